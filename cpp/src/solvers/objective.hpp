#pragma once

#include <gramfit/objective.hpp>

#include "solvers/normal_equation.hpp"

namespace gramfit::detail {

// Returns J for one target, and its gradient if `with_gradient`. Throws std::invalid_argument for
// invalid input.
CostAndGradient objective(const RowBlock& row_block, const PolynomialTerms& terms,
                          const Model& model, std::span<const double> theta, bool with_gradient,
                          const Context& context);

}  // namespace gramfit::detail
