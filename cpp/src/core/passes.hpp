#pragma once

// Multithreaded passes over a RowBlock. They apply a ColumnTransform, ignore rows of weight 0, and
// propagate invalid values as non-finite results.

#include <vector>

#include "core/moment_matrix.hpp"
#include "core/row_block.hpp"
#include "runtime/threads.hpp"

namespace gramfit::detail {

template <class Scalar>
MomentMatrix<Scalar> compute_moment_matrix(const RowBlock& row_block,
                                           const ColumnTransform& transform,
                                           const Context& context);

struct ResidualSums {
  std::vector<double> squares;  // Σ w r², for r = model - target
  Matrix<double> gradient;      // Σ w f r: design columns x targets
  double weight = 0;            // Σ w
};

// `coefficients` is design columns x targets.
ResidualSums compute_residual_sums(const RowBlock& row_block, const ColumnTransform& transform,
                                   const Matrix<double>& coefficients, bool with_gradient,
                                   const Context& context);

// Returns Σ w r² for each target, with each residual computed in double-double.
std::vector<double> compute_double_double_residuals(const RowBlock& row_block,
                                                    const ColumnTransform& transform,
                                                    const Matrix<DoubleDouble>& coefficients,
                                                    const Context& context);

// Writes out[row * row_step + target * target_step] in the data's units, reading only the variables
// of `row_block`. Returns whether all values are finite.
bool write_predictions(const RowBlock& row_block, const ColumnTransform& transform,
                       const Matrix<double>& coefficients, double* out, Index row_step,
                       Index target_step, const Context& context);

struct ColumnRange {
  std::vector<double> minimum;
  std::vector<double> maximum;
};

ColumnRange compute_column_ranges(const RowBlock& row_block, const Context& context);

}  // namespace gramfit::detail
