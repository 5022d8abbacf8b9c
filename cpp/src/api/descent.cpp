#include <algorithm>
#include <cmath>
#include <sstream>

#include "api/input.hpp"
#include "api/r_squared.hpp"
#include "api/result.hpp"
#include "solvers/gradient_descent.hpp"

namespace gramfit {
namespace {

using namespace detail;

void require_positive(const char* field, std::optional<double> value) {
  if (value && !(std::isfinite(*value) && *value > 0)) {
    throw_invalid_argument(field, " must be finite and above 0, not ", *value, ".");
  }
}

void validate_settings(const GradientDescent& settings) {
  require_positive("learning_rate", settings.learning_rate);
  require_positive("tol", settings.tol);
  require_positive("cost_tol", settings.cost_tol);
  if (settings.max_iter < 1)
    throw_invalid_argument("max_iter must be at least 1, not ", settings.max_iter, ".");
  if (settings.scaling > Scaling::none)
    throw_invalid_argument("scaling must be standard_deviation, range or none.");
}

// `first` is the first design column with a parameter: 0 with an intercept, and otherwise 1.
Matrix<double> read_start(const std::vector<double>& start, Index design_column_count,
                          Index target_count, Index first) {
  if (start.empty()) return {design_column_count, target_count};
  const Index length = design_column_count - first;
  if (std::ssize(start) != length * target_count) {
    throw_invalid_argument("start has ", start.size(), " values, but it must have ",
                           length * target_count, ".");
  }
  if (!std::ranges::all_of(start, [](double value) { return std::isfinite(value); })) {
    throw_invalid_argument("start has NaN or infinity.");
  }
  return Matrix<double>::generate(design_column_count, target_count, [&](Index i, Index t) {
    return i < first ? 0.0 : start[t * length + i - first];
  });
}

ColumnStatistics compute_statistics(const Solution& exact, const Model& model) {
  if (const auto* float64 = std::get_if<Factorization<double>>(&exact.factorization)) {
    return ColumnStatistics::from_moments(float64->moments, exact, model);
  }
  return ColumnStatistics::from_moments(
      std::get<Factorization<DoubleDouble>>(exact.factorization).moments, exact, model);
}

DivergenceError make_divergence_error(const DescentResult& run) {
  // Round down to five significant digits, so that the printed rate is stable.
  const double unit = std::pow(10.0, std::floor(std::log10(run.stable_rate)) - 4);
  std::ostringstream message;
  message << "The cost grew at step " << run.history.steps.back()
          << " with learning_rate=" << run.rate << ". Rates below "
          << std::floor(run.stable_rate / unit + 1e-7) * unit
          << " are stable on this data. Lower the rate, or leave it empty.";
  return {message.str(), run.stable_rate};
}

History select_target_history(const History& all, Index target, Index target_count,
                              Index design_column_count, Index first) {
  History selected{all.steps, {}, {}};
  selected.path.reserve(all.steps.size() * (design_column_count - first));
  for (Index k = 0; k < std::ssize(all.steps); ++k) {
    selected.cost.push_back(all.cost[k * target_count + target]);
    for (Index i = first; i < design_column_count; ++i) {
      selected.path.push_back(all.path[(k * design_column_count + i) * target_count + target]);
    }
  }
  return selected;
}

}  // namespace

std::vector<DescentFit> fit_descent_targets(const Columns& X, const Columns& Y,
                                            const GradientDescent& settings,
                                            const Options& options) {
  validate_settings(settings);
  const RowBlock row_block = make_row_block(X, Y, options);
  const PolynomialTerms terms(X.cols, options.degree, options.interactions);
  terms.check_size();
  const Index first = options.intercept ? 0 : 1;
  Matrix<double> start = read_start(settings.start, terms.design_column_count(), Y.cols, first);
  const Model model = make_model(options);
  const Context context{options.threads, {}};
  Solution exact = fit_normal_equation(row_block, terms, model, context);

  DescentProblem problem{exact, compute_statistics(exact, model), {}, model, std::move(start)};
  if (settings.scaling == Scaling::range) {
    problem.column_range = compute_design_range(row_block, exact.transform, context);
  }
  DescentResult run = run_gradient_descent(problem, settings, context);
  if (run.stop == Stop::diverged) throw make_divergence_error(run);
  const Matrix<double>& theta = run.solution.theta;
  if (!std::all_of(theta.data(), theta.data() + theta.rows() * theta.cols(),
                   [](double value) { return std::isfinite(value); })) {
    throw_invalid_argument("The coefficients are too large for float64. Rescale X or y.");
  }
  center_r2(run.solution.metrics, exact, model, context, [&](const Model& other) {
    return fit_normal_equation(row_block, terms, other, context);
  });
  if (run.converged) run.solution.factorization = std::move(exact.factorization);

  std::vector<DescentFit> fits;
  for (Fit& fit : FitAccess::make_fits(std::move(run.solution), options)) {
    History history = select_target_history(run.history, std::ssize(fits), Y.cols,
                                            terms.design_column_count(), first);
    fits.push_back({std::move(fit), run.converged, run.stop, run.history.steps.back(), run.rate,
                    std::move(history)});
  }
  return fits;
}

DescentFit fit_descent(const Columns& X, const Columns& y, const GradientDescent& settings,
                       const Options& options) {
  require_one_column(y);
  return std::move(fit_descent_targets(X, y, settings, options).front());
}

}  // namespace gramfit
