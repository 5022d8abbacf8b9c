#pragma once

// Witness rows: a small subset of the rows of X that refutes the same relations as all of them.
// Moments average over rows, so they cannot tell rounding from a deviation in a few rows, in small
// rows or in rows of low weight. They only propose a linear relation, and these rows verify it.

#include <optional>
#include <span>
#include <vector>

#include "core/moment_matrix.hpp"
#include "core/row_block.hpp"
#include "runtime/threads.hpp"

namespace gramfit::detail {

// The smallest part of a column's norm that double-double moments resolve.
constexpr double kResolution = 0x1p-46;

// A sample of the active rows, and the rows that violate its relations most. Weights are unused.
struct WitnessRows {
  std::vector<double> values;           // rows x variables, row-major, in the data's units
  std::vector<double> storage_epsilon;  // one per variable
  bool is_conclusive = false;  // no relation with a rounded column holds, whatever rows follow

  [[nodiscard]] RowBlock make_row_block() const;

  // Adds the active rows of `row_block`, whose values must be finite.
  void add_rows(const RowBlock& row_block, const PolynomialTerms& terms, const Context& context);
};

WitnessRows select_witness_rows(const RowBlock& row_block, const PolynomialTerms& terms,
                                const Context& context);

// Returns the witness rows of the union of two sets of rows.
std::optional<WitnessRows> merge_witness_rows(std::optional<WitnessRows> left,
                                              const std::optional<WitnessRows>& right,
                                              const PolynomialTerms& terms);

bool has_extreme_weights(const MomentMatrix<DoubleDouble>& moments);

// Whether rounding or weights could make `moments` propose a false relation.
bool needs_witness(const MomentMatrix<DoubleDouble>& moments);

// The design columns of the rows of `witness` under `transform`, and their rounding errors. A
// relation has one coefficient per design column, and each result has one value per row.
class RowPanel {
 public:
  RowPanel(const WitnessRows& witness, const ColumnTransform& transform);

  [[nodiscard]] const Matrix<double>& columns() const { return columns_; }
  [[nodiscard]] std::vector<double> compute_residuals(std::span<const double> relation) const;

  // Σⱼ εⱼ·|xⱼ·∂f/∂xⱼ|, for the polynomial f with the coefficients `relation`.
  [[nodiscard]] std::vector<double> compute_rounding_errors(std::span<const double> relation) const;

  // The largest residual that `relation` may have.
  [[nodiscard]] std::vector<double> compute_tolerances(std::span<const double> relation) const;

 private:
  PolynomialTerms terms_;
  Matrix<double> columns_;          // design columns x rows
  Matrix<double> errors_;           // variables x rows
  std::vector<double> magnitudes_;  // the maximum absolute value of each design column
};

}  // namespace gramfit::detail
