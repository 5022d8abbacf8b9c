#include "solvers/descent_reference.hpp"

#include <algorithm>
#include <cmath>

namespace gramfit::detail {
namespace {

constexpr double kFittedValueEpsilon = 0x1p-48;  // relative to the norm of its summands

// Returns the standard deviation of target t, or its magnitude if it is constant.
double get_target_scale(const ColumnStatistics& statistics, Index t) {
  if (statistics.target_variance[t] > 0) return std::sqrt(statistics.target_variance[t]);
  return statistics.target_mean[t] != 0 ? std::abs(statistics.target_mean[t]) : 1.0;
}

}  // namespace

ReferenceSolution::ReferenceSolution(const Solution& exact, const ColumnStatistics& statistics,
                                     const StandardizedCoordinates& coordinates, const Model& model)
    : exact_(exact),
      statistics_(statistics),
      coordinates_(coordinates),
      model_(model),
      design_column_count_(exact.transform.design_column_count()),
      target_count_(exact.transform.target_count()),
      right_hand_side_(target_count_, design_column_count_),
      coefficient_scales_(target_count_, design_column_count_),
      gradient_(target_count_, design_column_count_),
      errors_(target_count_, design_column_count_),
      excess_(target_count_),
      cost_(target_count_),
      scratch_(design_column_count_) {
  const ColumnTransform& transform = exact.transform;
  for (Index i = 0; i < design_column_count_; ++i)
    design_exponent_.push_back(transform.design_exponent(i));
  point_ = to_point(exact.theta);
  for (Index t = 0; t < target_count_; ++t) {
    if (coordinates.centered)
      point_(t, 0) = statistics.target_mean[t];  // equal, but free of cancellation
    const double deviation = get_target_scale(statistics, t);
    double summands = 0;
    double penalty = 0;
    for (Index i = 0; i < design_column_count_; ++i) {
      const double coefficient = scale_by_power_of_two(exact.theta(i, t), -theta_exponent(i, t));
      const double uncentered = model.intercept ? 0.0 : square(statistics.mean[i]);
      const double curvature =
          i == 0 ? 1.0 : statistics.variance(i) + uncentered + coordinates.penalty[i];
      coefficient_scales_(t, i) = std::max(std::abs(coefficient), deviation / std::sqrt(curvature));
      summands += coordinates.hessian(i, i) * square(point_(t, i));
      penalty += coordinates.penalty[i] * square(coefficient);
      right_hand_side_(t, i) = (statistics.covariance(i, design_column_count_ + t) +
                                coordinates.offset[i] * statistics.target_mean[t]) /
                               coordinates.scale[i];
    }
    // Keep the system consistent: rounding error in a null direction would cause endless drift.
    if (!exact.redundant.empty())
      multiply_symmetric(coordinates.hessian, &point_(t, 0), &right_hand_side_(t, 0));
    target_scales_.push_back(deviation);
    rounding_error_bound_.push_back(kFittedValueEpsilon * std::sqrt(summands) / deviation);
    const double norm =
        scale_by_power_of_two(exact.metrics[t].residual_norm,
                              -transform.target_exponent(t) - transform.weight_exponent / 2);
    min_cost_.push_back((square(norm) / statistics.weight + penalty) / 2);
  }
  find_null_directions();
}

void ReferenceSolution::find_null_directions() {
  null_directions_ = Matrix<double>(std::ssize(exact_.redundant), design_column_count_);
  for (Index k = 0; k < null_directions_.rows(); ++k) {
    const Index dropped = 1 + exact_.redundant[k];
    for (Index i = 0; i < design_column_count_; ++i) {
      null_directions_(k, i) = scale_by_power_of_two(
          exact_.null_vectors(i, k), design_exponent_[i] - design_exponent_[dropped]);
    }
    coordinates_.to_point(&null_directions_(k, 0));
    if (coordinates_.centered) null_directions_(k, 0) = 0;
    for (Index i = 0; i < design_column_count_; ++i)
      null_directions_(k, i) /= coordinates_.scale[dropped];
  }
}

Matrix<double> ReferenceSolution::to_point(const Matrix<double>& theta) const {
  auto point = Matrix<double>::generate(target_count_, design_column_count_, [&](Index t, Index i) {
    return scale_by_power_of_two(theta(i, t), -theta_exponent(i, t));
  });
  for (Index t = 0; t < target_count_; ++t) coordinates_.to_point(&point(t, 0));
  return point;
}

void ReferenceSolution::write_theta(const Matrix<double>& point, double* theta) {
  for (Index t = 0; t < target_count_; ++t) {
    std::copy_n(&point(t, 0), design_column_count_, scratch_.data());
    coordinates_.to_coefficients(scratch_.data());
    for (Index i = 0; i < design_column_count_; ++i) {
      theta[i * target_count_ + t] = scale_by_power_of_two(scratch_[i], theta_exponent(i, t));
    }
  }
}

void ReferenceSolution::evaluate_at(const Matrix<double>& point) {
  for (Index t = 0; t < target_count_; ++t) {
    double* gradient = &gradient_(t, 0);
    double* errors = &errors_(t, 0);
    multiply_symmetric(coordinates_.hessian, &point(t, 0), gradient);
    for (Index i = 0; i < design_column_count_; ++i) {
      gradient[i] -= right_hand_side_(t, i);
      errors[i] = point(t, i) - point_(t, i);
    }
    for (Index k = 0; k < null_directions_.rows(); ++k) {
      const double component = errors[1 + exact_.redundant[k]];
      for (Index i = 0; i < design_column_count_; ++i)
        errors[i] -= component * null_directions_(k, i);
    }
    for (const Index term : exact_.redundant) errors[1 + term] = 0;
    // Compute J from its minimum or from J(0), whichever has less cancellation.
    double excess = 0;
    double direct_cost = statistics_.target_variance[t] + square(statistics_.target_mean[t]);
    double imbalance = -direct_cost;
    for (Index i = 0; i < design_column_count_; ++i) {
      const double excess_term = errors[i] * gradient[i];
      const double direct_term = point(t, i) * (gradient[i] - right_hand_side_(t, i));
      excess += excess_term;
      direct_cost += direct_term;
      imbalance += std::abs(excess_term) - std::abs(direct_term);
    }
    excess_[t] = excess;
    cost_[t] = imbalance > 0 ? direct_cost / 2 : min_cost_[t] + std::abs(excess) / 2;
  }
}

Distance ReferenceSolution::compute_distance() {
  Distance distance;
  for (Index t = 0; t < target_count_; ++t) {
    const double excess = std::max(excess_[t], 0.0) / square(target_scales_[t]);
    std::copy_n(&errors_(t, 0), design_column_count_, scratch_.data());
    coordinates_.to_coefficients(scratch_.data());
    double length = 0;
    for (Index i = 0; i < design_column_count_; ++i) {
      distance.error = std::max(distance.error, std::abs(scratch_[i]) / coefficient_scales_(t, i));
      length += square(errors_(t, i));
    }
    distance.error = std::max(distance.error, std::sqrt(excess) - rounding_error_bound_[t]);
    distance.length += length / square(target_scales_[t]);
    distance.excess += excess;
  }
  return distance;
}

Solution ReferenceSolution::make_solution(const Matrix<double>& point, bool converged) {
  const ColumnTransform& transform = exact_.transform;
  Matrix<double> theta(design_column_count_, target_count_);
  write_theta(point, theta.data());
  Matrix<double> change = errors_;
  std::vector<FitMetrics> metrics;
  for (Index t = 0; t < target_count_; ++t) {
    double penalty = 0;
    for (Index i = 0; i < design_column_count_; ++i) {
      if (!converged) change(t, i) = point(t, i) - point_(t, i);
      penalty += coordinates_.penalty[i] * square(point(t, i) / coordinates_.scale[i]);
    }
    coordinates_.to_coefficients(&change(t, 0));
    for (Index i = 0; converged && i < design_column_count_; ++i) {
      theta(i, t) = exact_.theta(i, t) + scale_by_power_of_two(change(t, i), theta_exponent(i, t));
    }
    const double weight = statistics_.weight;
    const double uncentered = model_.intercept ? 0.0 : square(statistics_.target_mean[t]);
    metrics.push_back(FitMetrics::from_sums(transform, t, weight, (2 * cost_[t] - penalty) * weight,
                                            (statistics_.target_variance[t] + uncentered) * weight,
                                            penalty * weight));
  }
  const Matrix<double> translated =
      transform.unshifted().translate_coefficients(change.transposed(), transform);
  auto transformed_coefficients = Matrix<double>::generate(
      design_column_count_, target_count_,
      [&](Index i, Index t) { return exact_.transformed_coefficients(i, t) + translated(i, t); });
  return {std::move(theta),    transform,   std::move(transformed_coefficients),
          std::move(metrics),  exact_.rows, exact_.redundant,
          exact_.null_vectors, {}};
}

}  // namespace gramfit::detail
