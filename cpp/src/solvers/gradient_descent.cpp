#include "solvers/gradient_descent.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <stdexcept>
#include <utility>

#include "solvers/descent_reference.hpp"

namespace gramfit::detail {
namespace {

constexpr double kConvergedError = 1e-6;
constexpr Index kMinStallIterations = 1 << 16;  // before a stalled run stops
constexpr Index kWorkBetweenPolls = 1 << 23;    // multiplications
constexpr Index kStepOverhead = 100;            // in the same unit
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

// Records every step until the size limit, then every second step, every fourth, and so on.
class HistoryRecorder {
 public:
  HistoryRecorder(const ColumnTransform& transform, Index values)
      : transform_(transform),
        target_count_(transform.target_count()),
        length_(transform.design_column_count() * target_count_),
        capacity_(std::max<Index>(1, values / (length_ + target_count_ + 1) - 1)) {}

  void record_if_due(Index step, const Matrix<double>& point, ReferenceSolution& reference) {
    while (step >> downsample_count_ >= capacity_) downsample();
    if ((step & ((Index{1} << downsample_count_) - 1)) == 0) add(step, point, reference);
  }

  void add(Index step, const Matrix<double>& point, ReferenceSolution& reference) {
    history_.steps.push_back(step);
    for (Index t = 0; t < target_count_; ++t) {
      history_.cost.push_back(
          scale_by_power_of_two(reference.cost()[t], 2 * transform_.target_exponent(t)));
    }
    history_.path.resize(history_.path.size() + length_);
    reference.write_theta(point, &*(history_.path.end() - length_));
  }

  // The first and last entries are bitwise equal to `start` and `result`.
  History finish(const Matrix<double>& start, const Solution& result) {
    std::copy_n(start.data(), length_, history_.path.begin());
    std::copy_n(result.theta.data(), length_, history_.path.end() - length_);
    std::transform(result.metrics.begin(), result.metrics.end(),
                   history_.cost.end() - target_count_,
                   [](const FitMetrics& metrics) { return metrics.cost; });
    return std::move(history_);
  }

 private:
  void downsample() {
    ++downsample_count_;
    const Index retained_count = (std::ssize(history_.steps) + 1) / 2;
    const auto keep_even_entries = [retained_count](auto& values, Index width) {
      for (Index k = 1; k < retained_count; ++k) {
        std::copy_n(values.begin() + 2 * k * width, width, values.begin() + k * width);
      }
      values.resize(retained_count * width);
    };
    keep_even_entries(history_.steps, 1);
    keep_even_entries(history_.cost, target_count_);
    keep_even_entries(history_.path, length_);
  }

  const ColumnTransform& transform_;
  Index target_count_;
  Index length_;
  Index capacity_;  // excludes the last step
  int downsample_count_ = 0;
  History history_;
};

class StoppingCriteria {
 public:
  StoppingCriteria(const ColumnTransform& transform, const StandardizedCoordinates& coordinates,
                   const GradientDescent& settings)
      : transform_(transform),
        coordinates_(coordinates),
        settings_(settings),
        rate_(settings.learning_rate ? *settings.learning_rate : curvature().get_optimal_rate()),
        previous_cost_(transform.target_count(), kNaN) {}

  [[nodiscard]] double rate() const { return rate_; }

  const Curvature& curvature() {
    if (!curvature_) curvature_ = Curvature::from_hessian(coordinates_.hessian);
    return *curvature_;
  }

  // Returns the reason to stop, if any. Must be called once per step, in order.
  std::optional<Stop> check_stop(Index step, ReferenceSolution& reference) {
    bool finite = true;
    bool has_increased = false;
    bool is_satisfied = true;
    for (Index t = 0; t < transform_.target_count(); ++t) {
      const double change =
          reference.cost()[t] - std::exchange(previous_cost_[t], reference.cost()[t]);
      finite = finite && std::isfinite(previous_cost_[t]);
      has_increased = has_increased || change > 0;
      is_satisfied = is_satisfied && settings_.cost_tol &&
                     std::abs(scale_by_power_of_two(change, 2 * transform_.target_exponent(t))) <
                         *settings_.cost_tol;
    }
    if (!finite && step == 0) {
      throw std::invalid_argument(
          "The cost at start is too large for float64. Start nearer to zero.");
    }
    // At a stable rate, only rounding can raise the cost.
    if (!finite || (has_increased && rate_ > curvature().get_stable_rate())) return Stop::diverged;

    const bool is_last = step == settings_.max_iter;
    bool is_stalled = false;
    if (!settings_.cost_tol && settings_.tol) {
      const Distance distance = reference.compute_distance();
      // In exact arithmetic, each step reduces the distance or the excess cost.
      is_stalled = distance.length >= min_length_ && distance.excess >= min_excess_;
      is_satisfied =
          distance.error <= *settings_.tol || (is_stalled && distance.error <= kConvergedError);
      min_length_ = std::min(min_length_, distance.length);
      min_excess_ = std::min(min_excess_, distance.excess);
    } else if (!settings_.cost_tol) {
      is_satisfied = is_last;
    }
    if (is_satisfied) return Stop::rule_met;
    if (is_last) return Stop::out_of_steps;
    if (is_stalled && step >= kMinStallIterations) return Stop::stalled;
    return std::nullopt;
  }

 private:
  const ColumnTransform& transform_;
  const StandardizedCoordinates& coordinates_;
  const GradientDescent& settings_;
  std::optional<Curvature> curvature_;
  double rate_;
  std::vector<double> previous_cost_;  // at the step before
  double min_length_ = kInfinity;
  double min_excess_ = kInfinity;
};

}  // namespace

DescentResult run_gradient_descent(const DescentProblem& problem, const GradientDescent& settings,
                                   const Context& context) {
  const ColumnTransform& transform = problem.exact.transform;
  const StandardizedCoordinates coordinates(transform, problem.statistics, problem.column_range,
                                            problem.model, settings);
  ReferenceSolution reference(problem.exact, problem.statistics, coordinates, problem.model);
  StoppingCriteria criteria(transform, coordinates, settings);
  HistoryRecorder recorder(transform, problem.max_history_values);
  Matrix<double> point = reference.to_point(problem.start);
  const Index length = point.rows() * point.cols();
  const Index poll_interval = 1 + kWorkBetweenPolls / (length * point.cols() + kStepOverhead);

  DescentResult run;
  run.rate = criteria.rate();
  Index step = 0;
  for (Index next_poll = poll_interval;; ++step) {
    reference.evaluate_at(point);
    if (const std::optional<Stop> stop = criteria.check_stop(step, reference)) {
      run.stop = *stop;
      break;
    }
    recorder.record_if_due(step, point, reference);
    for (Index i = 0; i < length; ++i) point.data()[i] -= run.rate * reference.gradient().data()[i];
    if (step == next_poll) {
      next_poll += poll_interval;
      if (context.poll) context.poll();
      if (settings.progress) settings.progress(step);
    }
  }
  if (settings.progress) settings.progress(step);

  recorder.add(step, point, reference);
  if (run.stop != Stop::rule_met) run.stable_rate = criteria.curvature().get_stable_rate();
  run.converged =
      run.stop == Stop::rule_met && reference.compute_distance().error <= kConvergedError;
  run.solution = reference.make_solution(point, run.converged);
  run.history = recorder.finish(problem.start, run.solution);
  return run;
}

}  // namespace gramfit::detail
