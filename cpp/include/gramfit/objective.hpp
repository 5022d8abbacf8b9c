/// The cost J = (sum of w (h(x) - y)^2 + ridge * |coef|^2) / (2 * sum of w), at any theta.
/// theta[0] is the intercept, unless the options have none. Then comes one value for each term.
#pragma once

#include <gramfit/options.hpp>
#include <span>
#include <vector>

namespace gramfit {

/// J and its gradient at one theta.
struct CostAndGradient {
  double cost = 0.0;
  std::vector<double> gradient;  ///< In the order of theta.
};

/// @param X The variables, one row per observation.
/// @param y The target: one column with the rows of X.
/// @param theta The parameters at which to evaluate J.
/// @param options The model, the weights and the thread limit.
/// @return J at `theta`.
/// @throws std::invalid_argument For mismatched shapes, a non-finite value, an invalid option, or a
/// result that overflows float64.
double cost(const Columns& X, const Columns& y, std::span<const double> theta,
            const Options& options = {});

/// @return The gradient of J at `theta`, in the order of `theta`. Arguments and errors are those of
/// cost().
std::vector<double> gradient(const Columns& X, const Columns& y, std::span<const double> theta,
                             const Options& options = {});

/// @return J and its gradient, from one pass over X. Arguments and errors are those of cost().
CostAndGradient cost_and_gradient(const Columns& X, const Columns& y, std::span<const double> theta,
                                  const Options& options = {});

}  // namespace gramfit
