#include <array>
#include <gramfit/descent.hpp>
#include <limits>

#include "check.hpp"

namespace {

using check::is_near;
using gramfit::DescentFit;
using gramfit::fit_descent;
using gramfit::GradientDescent;
using gramfit::MatrixView;
using gramfit::Scaling;
using gramfit::Stop;
using Values = std::vector<double>;

constexpr std::array<double, 6> kX{1, 2, 3, 4, 5, 6};
constexpr std::array<double, 6> kY{13, 14, 20, 21, 25, 30};

GradientDescent make_fixed_step_settings(double rate, Scaling scaling, int steps) {
  return {.learning_rate = rate, .scaling = scaling, .max_iter = steps, .tol = {}};
}

}  // namespace

TEST(history_matches_the_textbook_iteration) {
  const DescentFit fit = fit_descent(kX, kY, make_fixed_step_settings(0.001, Scaling::none, 201));
  CHECK(is_near(fit.intercept, 1.4176282153086) && is_near(fit.coef[0], 4.8655662795761));
  CHECK(is_near(fit.cost, 5.839509869568));
  CHECK(!fit.converged && fit.stop == Stop::rule_met && fit.iterations == 201);
  CHECK(is_near(fit.predict(kX)[1], fit.intercept + 2 * fit.coef[0]));
  CHECK_THROWS(fit.standard_errors(), "errors");
  double intercept = 0;
  double slope = 0;
  for (std::size_t k = 0; k <= 201; ++k) {
    CHECK(is_near(fit.history.theta(k)[0], intercept) && is_near(fit.history.theta(k)[1], slope));
    double cost = 0;
    std::array<double, 2> gradient{};
    for (std::size_t i = 0; i < 6; ++i) {
      const double residual = intercept + slope * kX[i] - kY[i];
      cost += residual * residual / 12;
      gradient = {gradient[0] + residual / 6, gradient[1] + residual * kX[i] / 6};
    }
    CHECK(is_near(fit.history.cost[k], cost));
    intercept -= 0.001 * gradient[0];
    slope -= 0.001 * gradient[1];
  }
}

TEST(the_defaults_converge_on_unscaled_data) {
  Values x;
  for (const double value : kX) x.push_back(1.75e9 + 500 * value);
  const DescentFit fit = fit_descent(x, kY);
  CHECK(fit.converged && is_near(fit.coef[0], 3.4 / 500, 1e-9) && is_near(fit.cost, 0.6, 1e-9));
  CHECK(is_near(fit.standard_errors()[1], 0.3207134903 / 500, 1e-8));
}

// From zero, the first step is rate * cov(term, y) / scale² for each term.
TEST(each_term_is_scaled_by_its_own_range) {
  const Values x{-2, 0, 1, 1e9};
  const Values y{0, 0, 3, 0};
  const Values weights{1, 1, 1, 0};
  const GradientDescent one_step = make_fixed_step_settings(0.5, Scaling::range, 1);
  CHECK(is_near(fit_descent(x, y, one_step, {.weights = weights}).coef[0], 0.5 * 4 / 3 / 9));
  const DescentFit curve = fit_descent(x, y, one_step, {.weights = weights, .degree = 2});
  CHECK(is_near(curve.coef[0], 0.5 * 4 / 3 / 9) && is_near(curve.coef[1], 0.5 * -2 / 3 / 16));
}

TEST(several_targets_resume_without_an_intercept) {
  const Values Y{2, 1, 4, 2, 6, 3, 8, 4, 10, 5, 12, 6};
  const auto fits = gramfit::fit_descent_targets(kX, MatrixView<double>::row_major(Y.data(), 6, 2),
                                                 {.start = {7, -3}}, {.intercept = false});
  CHECK(fits[0].history.theta(0).size() == 1 && fits[1].history.theta(0)[0] == -3);
  CHECK(fits[0].converged && is_near(fits[0].coef[0], 2, 1e-9) &&
        is_near(fits[1].coef[0], 1, 1e-9));
  CHECK(is_near(fits[1].history.cost[0], 16.0 * 91 / 12));
}

TEST(redundant_terms_share_as_in_the_normal_equation) {
  Values x;
  for (const double value : kX) x.insert(x.end(), {value, 2 * value, 0.1});
  const auto X = MatrixView<double>::row_major(x.data(), 6, 3);
  const DescentFit fit = fit_descent(X, kY);
  CHECK(fit.converged && fit.rank == 1 && is_near(fit.intercept, 8.6, 1e-8));
  CHECK(is_near(fit.coef[0], 0.68, 1e-8) && is_near(fit.coef[1], 1.36, 1e-8) && fit.coef[2] == 0);
  CHECK_THROWS(fit_descent(X, kY, {}, {.redundant = gramfit::Redundant::raise}), "redundant");
}

TEST(divergence_gives_the_stable_rate) {
  const std::string message = check::get_error_message<gramfit::DivergenceError>(
      [] { fit_descent(kX, kY, make_fixed_step_settings(1.0, Scaling::none, 50)); });
  CHECK(message.find("Rates below 0.12512 are") != std::string::npos);
}

TEST(reaching_max_iter_is_reported) {
  const DescentFit fit = fit_descent(kX, kY, {.scaling = Scaling::none, .max_iter = 5});
  CHECK(!fit.converged && fit.stop == Stop::out_of_steps && fit.history.steps.size() == 6);
}

TEST(a_progress_callback_can_cancel_the_run) {
  GradientDescent settings =
      make_fixed_step_settings(0.001, Scaling::none, std::numeric_limits<int>::max());
  settings.progress = [](std::int64_t) { throw std::runtime_error("canceled"); };
  CHECK(check::get_error_message<std::runtime_error>([&] { fit_descent(kX, kY, settings); }) ==
        "canceled");
}

TEST(invalid_settings_name_the_field) {
  constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
  for (const double invalid : {0.0, -1.0, kNaN}) {
    CHECK_THROWS(fit_descent(kX, kY, {.learning_rate = invalid}), "learning_rate");
    CHECK_THROWS(fit_descent(kX, kY, {.tol = invalid}), "tol");
    CHECK_THROWS(fit_descent(kX, kY, {.cost_tol = invalid}), "cost_tol");
  }
  CHECK_THROWS(fit_descent(kX, kY, {.max_iter = 0}), "max_iter");
  CHECK_THROWS(fit_descent(kX, kY, {.start = {1, 2, 3}}), "start has 3 values");
  CHECK_THROWS(fit_descent(kX, kY, {.start = {1, kNaN}}), "start has NaN");
  CHECK_THROWS(fit_descent(kX, Values{1, 2}), "rows");
}
