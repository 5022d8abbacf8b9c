#include "solvers/objective.hpp"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "core/passes.hpp"

namespace gramfit::detail {
namespace {

// Outside this range of Σ w, the weights are rescaled so that Σ w r² cannot overflow or underflow.
constexpr double kMinTotalWeight = 1e-9;
constexpr double kMaxTotalWeight = 1e18;

bool all_finite(std::span<const double> values) {
  return std::ranges::all_of(values, [](double value) { return std::isfinite(value); });
}

}  // namespace

CostAndGradient objective(const RowBlock& row_block, const PolynomialTerms& terms,
                          const Model& model, std::span<const double> theta, bool with_gradient,
                          const Context& context) {
  ColumnTransform transform = ColumnTransform::make_identity(terms, 1);
  const Index first = model.intercept ? 0 : 1;
  if (static_cast<Index>(theta.size()) != transform.design_column_count() - first) {
    throw std::invalid_argument("theta has " + std::to_string(theta.size()) +
                                " values, but it must have " +
                                std::to_string(transform.design_column_count() - first) + ".");
  }
  if (!all_finite(theta)) throw std::invalid_argument("theta has NaN or infinity.");
  Matrix<double> coefficients(transform.design_column_count(), 1);
  std::ranges::copy(theta, &coefficients(first, 0));

  ResidualSums sums =
      compute_residual_sums(row_block, transform, coefficients, with_gradient, context);
  if (!std::isfinite(sums.squares[0]) ||
      !(sums.weight > kMinTotalWeight && sums.weight < kMaxTotalWeight)) {
    row_block.check_values();
    if (row_block.compute_max_weight() == 0)
      throw std::invalid_argument(row_block.get_empty_message());
    transform.weight_exponent = compute_weight_exponent(row_block.compute_max_weight());
    sums = compute_residual_sums(row_block, transform, coefficients, with_gradient, context);
  }
  const double ridge = scale_by_power_of_two(model.ridge, -transform.weight_exponent);
  CostAndGradient result{sums.squares[0], {}};
  for (Index i = first; i < transform.design_column_count(); ++i) {
    const double penalty_gradient = i > 0 ? ridge * coefficients(i, 0) : 0.0;
    result.cost += penalty_gradient * coefficients(i, 0);
    result.gradient.push_back((sums.gradient(i, 0) + penalty_gradient) / sums.weight);
  }
  result.cost /= 2 * sums.weight;
  if (!std::isfinite(result.cost) || !all_finite(result.gradient)) {
    throw std::invalid_argument("The cost or its gradient is too large for float64 at this theta.");
  }
  return result;
}

}  // namespace gramfit::detail
