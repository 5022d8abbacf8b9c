#pragma once

// The standardized coordinates in which gradient descent runs, and the Hessian of the cost in them.

#include <gramfit/descent.hpp>
#include <vector>

#include "core/passes.hpp"
#include "solvers/normal_equation.hpp"

namespace gramfit::detail {

// Weighted statistics of the unshifted design columns and the targets, in the transform's scale.
struct ColumnStatistics {
  double weight = 0;
  std::vector<double> mean;
  std::vector<double> target_mean;
  std::vector<double> target_variance;
  Matrix<double> covariance;  // design columns x (design columns + targets)

  template <class Scalar>
  static ColumnStatistics from_moments(const MomentMatrix<Scalar>& moments, const Solution& exact,
                                       const Model& model);

  [[nodiscard]] double variance(Index design_column) const {
    return covariance(design_column, design_column);
  }
};

// Returns the minimum and maximum of each unshifted design column, in the scale of `transform`.
ColumnRange compute_design_range(const RowBlock& row_block, const ColumnTransform& transform,
                                 const Context& context);

// Design column j becomes (f - center[j]) / scale[j]. A point holds the coefficients of those
// columns, contiguous for each target.
struct StandardizedCoordinates {
  // `column_range` is read only for Scaling::range.
  StandardizedCoordinates(const ColumnTransform& transform, const ColumnStatistics& statistics,
                          const ColumnRange& column_range, const Model& model,
                          const GradientDescent& settings);

  [[nodiscard]] Index design_column_count() const { return static_cast<Index>(scale.size()); }

  // Convert one target's values in place, from and to coefficients of the unshifted design columns.
  void to_point(double* values) const;
  void to_coefficients(double* values) const;

  bool centered;
  std::vector<double> center;
  std::vector<double> scale;
  std::vector<double> offset;   // mean after centering; offset[0] is 1 with an intercept, else 0
  std::vector<double> penalty;  // the ridge's curvature for each unscaled design column
  Matrix<double> hessian;
};

// out = matrix * vector, for a symmetric matrix.
void multiply_symmetric(const Matrix<double>& matrix, const double* vector, double* out);

// Ritz estimates of the extreme eigenvalues of a Hessian. Both lie inside its spectrum.
struct Curvature {
  double minimum = 0;
  double maximum = 0;

  static Curvature from_hessian(const Matrix<double>& hessian);

  // Descent converges at every rate below this one.
  [[nodiscard]] double get_stable_rate() const;
  [[nodiscard]] double get_optimal_rate() const;
};

}  // namespace gramfit::detail
