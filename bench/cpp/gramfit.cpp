#include <algorithm>
#include <cstddef>
#include <gramfit/gramfit.hpp>
#include <span>
#include <vector>

#include "problem.hpp"

namespace {

gramfit::MatrixView<double> make_x_view(const Problem& problem) {
  using View = gramfit::MatrixView<double>;
  return problem.row_major ? View::row_major(problem.x, problem.rows, problem.columns)
                           : View::column_major(problem.x, problem.rows, problem.columns);
}

std::span<const double> make_row_span(const double* values, const Problem& problem) {
  return {values, values == nullptr ? 0 : static_cast<std::size_t>(problem.rows)};
}

gramfit::Fit fit(const Problem& problem) {
  gramfit::Options options;
  if (problem.weights != nullptr) options.weights = make_row_span(problem.weights, problem);
  options.ridge = problem.ridge;
  options.degree = problem.degree;
  return gramfit::fit(make_x_view(problem), make_row_span(problem.y, problem), options);
}

void write_answer(double first, const std::vector<double>& rest, double* answer) {
  answer[0] = first;
  std::ranges::copy(rest, answer + 1);
}

gramfit::Fit model_for_predict;

}  // namespace

BENCH_EXPORT void gramfit_fit(const Problem& problem, double* answer) {
  const auto result = fit(problem);
  write_answer(result.intercept, result.coef, answer);
}

BENCH_EXPORT void gramfit_moments(const Problem& problem, double* answer) {
  const auto moments =
      gramfit::Moments::of(make_x_view(problem), make_row_span(problem.y, problem));
  const auto result = (moments + moments).solve();
  write_answer(result.intercept, result.coef, answer);
}

BENCH_EXPORT void gramfit_descent(const Problem& problem, double* answer) {
  const gramfit::GradientDescent settings{.learning_rate = problem.learning_rate,
                                          .scaling = gramfit::Scaling::none,
                                          .max_iter = problem.steps,
                                          .tol = {}};
  const auto result =
      gramfit::fit_descent(make_x_view(problem), make_row_span(problem.y, problem), settings);
  write_answer(result.intercept, result.coef, answer);
}

BENCH_EXPORT void gramfit_standard_errors(const Problem& problem, double* answer) {
  std::ranges::copy(fit(problem).standard_errors(), answer);
}

// At a theta of ones: the cost, then the gradient.
BENCH_EXPORT void gramfit_gradient(const Problem& problem, double* answer) {
  const std::vector<double> theta(static_cast<std::size_t>(problem.columns) + 1, 1.0);
  const auto result =
      gramfit::cost_and_gradient(make_x_view(problem), make_row_span(problem.y, problem), theta);
  write_answer(result.cost, result.gradient, answer);
}

BENCH_EXPORT void gramfit_fit_for_predict(const Problem& problem, double* /*answer*/) {
  model_for_predict = fit(problem);
}

// The first and the last value: a copy of them all would be timed too.
BENCH_EXPORT void gramfit_predict(const Problem& problem, double* answer) {
  const auto values = model_for_predict.predict(make_x_view(problem));
  answer[0] = values.front();
  answer[1] = values.back();
}
