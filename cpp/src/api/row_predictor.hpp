#pragma once

#include <array>
#include <vector>

#include "core/solution.hpp"

namespace gramfit::detail {

// Evaluates a model on one row without allocating. Like the kernels, it works in transformed
// coordinates, where a large offset causes no cancellation.
class RowPredictor {
 public:
  explicit RowPredictor(const Solution& solution)
      : terms_(solution.transform.terms),
        coefficients_(solution.transformed_coefficients.transposed()) {
    const ColumnTransform& transform = solution.transform;
    for (Index j = 0; j < transform.columns(); ++j) {
      const bool is_variable = j < transform.variable_count();
      const int exponent = transform.exponent[j];
      scale_.push_back(scale_by_power_of_two(1.0, is_variable ? -exponent : exponent));
      offset_.push_back(transform.shift[j] * (is_variable ? scale_.back() : 1.0));
    }
  }

  // Returns the prediction of `target` for the row whose variable j is get_variable(j).
  template <class GetVariable>
  [[nodiscard]] double predict(Index target, GetVariable get_variable) const {
    const double* const coefficients = &coefficients_(target, 0);
    const Index count = terms_.variable_count();
    const auto get_transformed = [&](Index j) { return get_variable(j) * scale_[j] - offset_[j]; };

    std::array<double, kAccumulatorCount> sums{};
    Index j = 0;
    for (; j + kAccumulatorCount <= count; j += kAccumulatorCount) {
      for (Index k = 0; k < kAccumulatorCount; ++k) {
        sums[k] += get_transformed(j + k) * coefficients[1 + j + k];
      }
    }
    double total = (sums[0] + sums[2]) + (sums[1] + sums[3]);
    for (; j < count; ++j) total += get_transformed(j) * coefficients[1 + j];
    for (Index term = 1 + count; term < terms_.design_column_count(); ++term) {
      double monomial = 1;
      for (Index i = term; i > 0; i = terms_.parent(i))
        monomial *= get_transformed(terms_.factor(i));
      total += monomial * coefficients[term];
    }
    return (total + coefficients[0]) * scale_[count + target] + offset_[count + target];
  }

 private:
  static constexpr Index kAccumulatorCount = 4;  // independent sums hide the latency of addition

  PolynomialTerms terms_;
  Matrix<double> coefficients_;  // targets x design columns
  std::vector<double> scale_;    // u = x * scale - offset, and y = model * scale + offset
  std::vector<double> offset_;
};

}  // namespace gramfit::detail
