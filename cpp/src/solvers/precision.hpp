#pragma once

#include <vector>

#include "core/solution.hpp"
#include "runtime/threads.hpp"

namespace gramfit::detail {

// The error of a float64 moment and of its factor, relative to the norms of the two columns.
constexpr double kFloat64Error = 8e-15;

// The norm to which each design column's error is relative, under `transform`. It exceeds the
// column's own norm where the translation cancels, as in a product of two dummies.
template <class Scalar>
Matrix<double> compute_error_norms(const MomentMatrix<Scalar>& moments,
                                   const ColumnTransform& transform) {
  auto norms = Matrix<double>::generate(moments.design_column_count(), 1, [&](Index i, Index) {
    return std::sqrt(moments.diagonal(i));
  });
  transform.translate_monomials(
      norms, [&](Index j) { return std::abs(moments.transform.compute_offset(transform, j).hi); });
  return norms;
}

// Estimates the forward error from random perturbations of size kFloat64Error. `solved` holds the
// same rows as `moments`, under the transform of `upper` and `coefficients`.
bool is_float64_sufficient(const MomentMatrix<double>& moments, const MomentMatrix<double>& solved,
                           const Matrix<double>& upper, const Matrix<double>& coefficients,
                           const std::vector<double>& residual,
                           const std::vector<double>& rounding_error_bound, const Context& context);

// Whether `residual`, Σ w r², is above the rounding of y but below what `moments` resolve.
bool has_residual_cancellation(const MomentMatrix<DoubleDouble>& moments,
                               const Matrix<DoubleDouble>& coefficients,
                               const std::vector<double>& residual);

}  // namespace gramfit::detail
