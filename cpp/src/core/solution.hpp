#pragma once

#include <variant>
#include <vector>

#include "core/moment_matrix.hpp"

namespace gramfit::detail {

// Goodness of fit for one target, in the data's units.
struct FitMetrics {
  double cost;  // J, with the ridge penalty
  double r2;
  double residual_norm;  // sqrt(Σ w r²)

  // From Σ w, Σ w r², the total sum of squares and ridge·‖coef‖², in the units of `transform`.
  static FitMetrics from_sums(const ColumnTransform& transform, Index target, double weight,
                              double residual, double total, double penalty) {
    residual = std::max(residual, 0.0);
    const int exponent = transform.target_exponent(target);
    const double unexplained = total > 0 ? residual / total : 0.0;
    return {scale_by_power_of_two((residual + penalty) / (2 * weight), 2 * exponent),
            1 - unexplained,
            scale_by_power_of_two(std::sqrt(residual), exponent + transform.weight_exponent / 2)};
  }
};

// UᵀU is the Gram matrix plus the ridge, under moments.transform if `is_shifted`, and otherwise
// under its unshifted form.
template <class Scalar>
struct Factorization {
  MomentMatrix<Scalar> moments;
  Matrix<Scalar> upper;
  bool is_shifted;
};

// The result of a solver.
struct Solution {
  Matrix<double> theta;  // design columns x targets, in the data's units; row 0 is the intercept
  ColumnTransform transform;
  Matrix<double> transformed_coefficients;  // under `transform`, free of cancellation
  std::vector<FitMetrics> metrics;
  Index rows = 0;
  std::vector<Index> redundant;  // indices of terms
  Matrix<double> null_vectors;   // per redundant term, a theta that predicts zero
  std::variant<std::monostate, Factorization<double>, Factorization<DoubleDouble>> factorization;
};

}  // namespace gramfit::detail
