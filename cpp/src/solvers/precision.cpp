#include "solvers/precision.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/cholesky.hpp"

namespace gramfit::detail {
namespace {

constexpr double kCoefficientTolerance = 1e-10;
constexpr double kResidualTolerance = 5e-9;
// Double-double decides the rank once rounding is this part of a pivot.
constexpr double kRankSafetyMargin = 1e-3;
constexpr Index kProbeCount = 8;
// Residuals of about 50 units in the last place, squared.
constexpr double kResidualRoundingThreshold = 1e-28;
// Below this, Σ w r² from double-double moments has under 8 digits.
constexpr double kCancellationThreshold = 1e-20;

// Fixed pseudo-random numbers of unit variance.
double make_probe(Index row, Index column) {
  auto bits = static_cast<std::uint32_t>(row * kProbeCount + column + 1) * 0x9E3779B9U;
  bits = (bits ^ (bits >> 15U)) * 0x85EBCA6BU;
  return (bits * 0x1p-32 - 0.5) * 2 * std::numbers::sqrt3;
}

double compute_root_mean_square(const Matrix<double>& rows, Index row) {
  double sum = 0;
  for (Index j = 0; j < kProbeCount; ++j) sum += square(rows(row, j));
  return std::sqrt(sum / kProbeCount);
}

}  // namespace

bool is_float64_sufficient(const MomentMatrix<double>& moments, const MomentMatrix<double>& solved,
                           const Matrix<double>& upper, const Matrix<double>& coefficients,
                           const std::vector<double>& residual,
                           const std::vector<double>& rounding_error_bound,
                           const Context& context) {
  const ColumnTransform& transform = solved.transform;
  const ColumnTransform unshifted = transform.unshifted();
  const Index size = solved.design_column_count();
  const Matrix<double> norms = compute_error_norms(moments, transform);
  std::vector<double> magnitude(solved.target_count());
  for (Index t = 0; t < solved.target_count(); ++t) {
    double sum = solved.diagonal(size + t);
    for (Index i = 0; i < size; ++i) sum += square(norms(i, 0) * coefficients(i, t));
    if (!(kFloat64Error * sum <= kResidualTolerance * residual[t])) return false;
    magnitude[t] = std::sqrt(sum);
  }

  const auto perturbation = [&](Index i, Index j) { return norms(i, 0) * make_probe(i, j); };
  Matrix<double> response =
      solve_cholesky(upper, Matrix<double>::generate(size, kProbeCount, perturbation), context);
  double proximity = 0;
  for (Index i = 0; i < size; ++i) {
    // The error of the moments counts too: with a constant target, no other check can fail.
    const double pivot_error = rounding_error_bound[i] + kFloat64Error * square(norms(i, 0));
    if (norms(i, 0) > 0)
      proximity += pivot_error * compute_root_mean_square(response, i) / norms(i, 0);
  }
  if (!(proximity <= kRankSafetyMargin)) return false;

  response = transform.translate_coefficients(std::move(response), unshifted);
  const Matrix<double> theta = transform.transform_solution(coefficients, unshifted);
  const auto deviation = [&](Index column) {
    const double mean = moments.products(0, column) / moments.weight();
    return std::sqrt(std::max(moments.diagonal(column) / moments.weight() - square(mean), 0.0));
  };
  // An upper bound on the standard deviation of each reported term; exact at degree 1.
  auto term_deviations =
      Matrix<double>::generate(size, 1, [&](Index i, Index) { return deviation(i); });
  term_deviations(0, 0) = 0;
  transform.translate_monomials(term_deviations, [&](Index j) {
    return std::abs(moments.transform.compute_offset(unshifted, j).hi);
  });
  term_deviations(0, 0) = 1;
  for (Index i = 0; i < size; ++i) {
    const double error =
        kFloat64Error * compute_root_mean_square(response, i) * term_deviations(i, 0);
    for (Index t = 0; t < solved.target_count(); ++t) {
      const double scale =
          std::max(std::abs(theta(i, t)) * term_deviations(i, 0), deviation(size + t));
      if (!(error * magnitude[t] <= kCoefficientTolerance * scale)) return false;
    }
  }
  return true;
}

bool has_residual_cancellation(const MomentMatrix<DoubleDouble>& moments,
                               const Matrix<DoubleDouble>& coefficients,
                               const std::vector<double>& residual) {
  for (Index t = 0; t < moments.target_count(); ++t) {
    double magnitude = moments.diagonal(moments.design_column_count() + t);
    for (Index i = 0; i < moments.design_column_count(); ++i) {
      magnitude += moments.diagonal(i) * square(coefficients(i, t).hi);
    }
    if (residual[t] < kCancellationThreshold * magnitude &&
        residual[t] > kResidualRoundingThreshold *
                          std::max(magnitude, moments.compute_total_squares(t, false))) {
      return true;
    }
  }
  return false;
}

}  // namespace gramfit::detail
