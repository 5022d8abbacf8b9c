#pragma once

// Measures the distance from an iterate to the exact solution: on an ill-conditioned problem, a
// small gradient does not imply a small error. Points, gradients and errors are targets x design
// columns.

#include <vector>

#include "solvers/descent_coordinates.hpp"

namespace gramfit::detail {

struct Distance {
  double error = 0;   // the largest relative error of a coefficient or of the fitted values
  double length = 0;  // squared, in standardized coordinates
  double excess = 0;  // cost above the minimum, summed over targets
};

class ReferenceSolution {
 public:
  ReferenceSolution(const Solution& exact, const ColumnStatistics& statistics,
                    const StandardizedCoordinates& coordinates, const Model& model);

  // Convert from and to theta, which is design columns x targets in the data's units.
  [[nodiscard]] Matrix<double> to_point(const Matrix<double>& theta) const;
  void write_theta(const Matrix<double>& point, double* theta);

  // Updates the gradient, cost and distance for `point`.
  void evaluate_at(const Matrix<double>& point);

  [[nodiscard]] const Matrix<double>& gradient() const { return gradient_; }
  [[nodiscard]] const std::vector<double>& cost() const { return cost_; }
  [[nodiscard]] Distance compute_distance();

  // If `converged`, the null space component is taken from the exact solution.
  [[nodiscard]] Solution make_solution(const Matrix<double>& point, bool converged);

 private:
  void find_null_directions();
  [[nodiscard]] int theta_exponent(Index design_column, Index target) const {
    return exact_.transform.target_exponent(target) - design_exponent_[design_column];
  }

  const Solution& exact_;
  const ColumnStatistics& statistics_;
  const StandardizedCoordinates& coordinates_;
  Model model_;
  Index design_column_count_;
  Index target_count_;
  std::vector<int> design_exponent_;
  Matrix<double> point_;
  Matrix<double> right_hand_side_;            // gradient = hessian * point - right_hand_side
  Matrix<double> coefficient_scales_;         // denominators of the relative errors
  Matrix<double> null_directions_;            // one per redundant term
  std::vector<double> target_scales_;         // denominators of the fitted values' errors
  std::vector<double> rounding_error_bound_;  // of the fitted values, in float64
  std::vector<double> min_cost_;

  Matrix<double> gradient_;
  Matrix<double> errors_;  // point - solution, without its null space component
  std::vector<double> excess_;
  std::vector<double> cost_;
  std::vector<double> scratch_;
};

}  // namespace gramfit::detail
