/// Batch gradient descent: theta <- theta - learning_rate * gradient of J, with its history.
///
/// One pass computes the moments, and each step then costs O(terms^2) for any number of rows.
#pragma once

#include <cstdint>
#include <functional>
#include <gramfit/fit.hpp>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace gramfit {

/// Steps are taken on (term - center) / scale. The center is the weighted mean. Without an
/// intercept it is 0, and the scale is measured about 0. A constant term has a scale of 1.
enum class Scaling : std::uint8_t {
  standard_deviation,
  range,  ///< max - min.
  none,   ///< Neither centered nor scaled.
};

/// The settings of fit_descent().
struct GradientDescent {
  /// Used as given. If empty, a fast and stable rate is derived from the curvature.
  std::optional<double> learning_rate{};
  Scaling scaling = Scaling::standard_deviation;
  std::int64_t max_iter = 3'000'000;
  /// Stop at this relative distance from the exact solution, which does not depend on units. If it
  /// is empty, and `cost_tol` is too, exactly `max_iter` steps are taken.
  std::optional<double> tol = 1e-10;
  /// Stop when a step changes J by less than this. It replaces `tol`.
  std::optional<double> cost_tol{};
  /// The first theta in the data's units: the intercept, if there is one, then each term. With
  /// several targets, one theta after another. Empty means zero.
  std::vector<double> start{};
  /// Called every few milliseconds, and at the end, with the number of steps so far. An exception
  /// that it throws ends the run and reaches the caller.
  std::function<void(std::int64_t)> progress{};
};

/// Why a run ended.
enum class Stop : std::uint8_t {
  rule_met,      ///< `tol`, `cost_tol`, or `max_iter` where there is neither.
  out_of_steps,  ///< `max_iter` was reached first.
  stalled,       ///< The steps became too small for float64, far from the solution.
  diverged,      ///< Never returned: DivergenceError is thrown.
};

/// cost[k] and theta(k) hold after steps[k] steps, from the start to the result. steps[k] == k
/// until the history fills 64 MB. A longer run keeps every second step, or every fourth and so on.
struct History {
  std::vector<std::int64_t> steps;
  std::vector<double> cost;
  std::vector<double> path;  ///< One theta after another, each in the form of `start`.

  /// @return The parameters after steps[k] steps. `k` must be less than steps.size().
  [[nodiscard]] std::span<const double> theta(std::size_t k) const {
    const std::size_t length = path.size() / steps.size();
    return std::span(path).subspan(k * length, length);
  }
};

/// A Fit with the outcome and the history of gradient descent.
struct DescentFit : Fit {
  /// Whether the coefficients match the exact solution to 6 digits. Check it: reaching `max_iter`
  /// does not throw. With redundant terms, a converged fit follows Options::redundant.
  bool converged = false;
  Stop stop = Stop::rule_met;
  std::int64_t iterations = 0;
  double learning_rate = 0.0;  ///< The rate that was used.
  History history;
};

/// Thrown when the cost increases because the learning rate is too large.
class DivergenceError : public std::runtime_error {
 public:
  DivergenceError(const std::string& message, double stable_rate)
      : std::runtime_error(message), stable_rate_(stable_rate) {}

  /// @return The supremum of the learning rates that are stable on the same data.
  [[nodiscard]] double stable_rate() const { return stable_rate_; }

 private:
  double stable_rate_;
};

/// Fits least squares by batch gradient descent.
/// @param X The variables, one row per observation.
/// @param y The target: one column with the rows of X.
/// @param settings The learning rate, the scaling and the stopping criteria.
/// @param options The model, the weights and the thread limit.
/// @throws DivergenceError If the learning rate is too large.
/// @throws std::invalid_argument As fit(), and for invalid `settings`.
DescentFit fit_descent(const Columns& X, const Columns& y, const GradientDescent& settings = {},
                       const Options& options = {});

/// As fit_descent(), for several targets that share the learning rate and stop together.
/// @return One DescentFit per column of Y.
std::vector<DescentFit> fit_descent_targets(const Columns& X, const Columns& Y,
                                            const GradientDescent& settings = {},
                                            const Options& options = {});

}  // namespace gramfit
