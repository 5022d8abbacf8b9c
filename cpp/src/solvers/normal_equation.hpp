#pragma once

// The normal equation, in the cheapest precision that meets the accuracy guarantee.

#include <optional>
#include <vector>

#include "core/row_block.hpp"
#include "core/solution.hpp"
#include "core/witness.hpp"
#include "runtime/threads.hpp"

namespace gramfit::detail {

struct Model {
  bool intercept = true;
  double ridge = 0;
  bool share = true;  // redundant terms share coefficients; otherwise the later ones get zero
};

// Whether a problem with `width` design columns and targets is too small to gain from float64.
bool is_double_double_as_fast(Index row_count, Index width);

// Throws std::invalid_argument for bad values, and if no row has a positive weight.
Solution fit_normal_equation(const RowBlock& row_block, const PolynomialTerms& terms,
                             const Model& model, const Context& context);

// Returns nothing if `moments` are float64 and too inaccurate. `rows` are read only where the
// moments cannot decide the rank, or resolve the residual. Without them, `witness` verifies
// relations.
template <class Scalar>
std::optional<Solution> solve(MomentMatrix<Scalar> moments, const Model& model,
                              const Context& context, const RowBlock* rows = nullptr,
                              const std::optional<WitnessRows>& witness = {});

Solution solve_double_double(MomentMatrix<DoubleDouble> moments, const Model& model,
                             const Context& context, const RowBlock* rows = nullptr,
                             const std::optional<WitnessRows>& witness = {});

// The diagonal that `ridge` adds to the Gram matrix, for the unshifted design columns of
// `transform`.
std::vector<double> compute_ridge_penalty(const ColumnTransform& transform, double ridge);

}  // namespace gramfit::detail
