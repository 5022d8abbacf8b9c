#include "solvers/objective.hpp"

#include "api/input.hpp"

namespace gramfit {
namespace detail {
namespace {

CostAndGradient evaluate(const Columns& X, const Columns& y, std::span<const double> theta,
                         const Options& options, bool with_gradient) {
  require_one_column(y);
  const RowBlock row_block = make_row_block(X, y, options);
  return objective(row_block, PolynomialTerms(X.cols, options.degree, options.interactions),
                   make_model(options), theta, with_gradient, {options.threads, {}});
}

}  // namespace
}  // namespace detail

double cost(const Columns& X, const Columns& y, std::span<const double> theta,
            const Options& options) {
  return detail::evaluate(X, y, theta, options, false).cost;
}

std::vector<double> gradient(const Columns& X, const Columns& y, std::span<const double> theta,
                             const Options& options) {
  return detail::evaluate(X, y, theta, options, true).gradient;
}

CostAndGradient cost_and_gradient(const Columns& X, const Columns& y, std::span<const double> theta,
                                  const Options& options) {
  return detail::evaluate(X, y, theta, options, true);
}

}  // namespace gramfit
