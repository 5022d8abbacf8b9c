#pragma once

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "core/matrix.hpp"
#include "core/polynomial_terms.hpp"

namespace gramfit::detail {

// Maps column j of [X y] to u = (x - shift[j]) / 2^exponent[j], and a weight w to w /
// 2^weight_exponent, where weight_exponent is even. The design columns are 1 and the terms in u.
struct ColumnTransform {
  PolynomialTerms terms{0};
  std::vector<double> shift;
  std::vector<int> exponent;
  int weight_exponent = 0;

  static ColumnTransform make_identity(const PolynomialTerms& terms, Index target_count) {
    const auto columns = static_cast<std::size_t>(terms.variable_count() + target_count);
    return {terms, std::vector<double>(columns), std::vector<int>(columns)};
  }

  [[nodiscard]] Index variable_count() const { return terms.variable_count(); }
  [[nodiscard]] Index design_column_count() const { return terms.design_column_count(); }
  [[nodiscard]] Index columns() const { return static_cast<Index>(shift.size()); }
  [[nodiscard]] Index target_count() const { return columns() - variable_count(); }
  [[nodiscard]] int target_exponent(Index t) const { return exponent[variable_count() + t]; }

  // Returns the base-2 exponent of the divisor of `design_column`.
  [[nodiscard]] int design_exponent(Index design_column) const {
    int total = 0;
    for (Index i = design_column; i > 0; i = terms.parent(i)) total += exponent[terms.factor(i)];
    return total;
  }

  [[nodiscard]] ColumnTransform unshifted() const {
    return {terms, std::vector<double>(shift.size()), exponent, weight_exponent};
  }

  // Returns u_other - u for column j. `other` must have the same exponents.
  [[nodiscard]] DoubleDouble compute_offset(const ColumnTransform& other, Index j) const {
    return two_sum(scale_by_power_of_two(shift[j], -exponent[j]),
                   -scale_by_power_of_two(other.shift[j], -exponent[j]));
  }

  // Converts `rows`, one per monomial of u, in place to the monomials of u + offset(variable).
  template <class Scalar, class Offset>
  void translate_monomials(Matrix<Scalar>& rows, Offset offset) const {
    for (Index variable = 0; variable < variable_count(); ++variable) {
      const Scalar delta = convert_precision<Scalar>(offset(variable));
      if (to_float64(delta) == 0.0) continue;
      if (terms.degree() == 1) rows.add_row(1 + variable, 0, delta);
      for (int min_power = 1; terms.degree() > 1 && min_power <= terms.degree(); ++min_power) {
        const auto& steps = terms.derivatives(variable);
        for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
          if (step->power >= min_power) rows.add_row(step->upper, step->lower, delta);
        }
      }
    }
  }

  // Rewrites each column of `coefficients`, a polynomial in u, as a polynomial in the u of `other`.
  template <class Scalar>
  [[nodiscard]] Matrix<Scalar> translate_coefficients(Matrix<Scalar> coefficients,
                                                      const ColumnTransform& other) const {
    for (Index variable = 0; variable < variable_count(); ++variable) {
      const Scalar delta = convert_precision<Scalar>(other.compute_offset(*this, variable));
      if (to_float64(delta) == 0.0) continue;
      if (terms.degree() == 1) coefficients.add_row(0, 1 + variable, delta);
      for (int min_power = terms.degree(); terms.degree() > 1 && min_power >= 1; --min_power) {
        for (const PolynomialTerms::Derivative& step : terms.derivatives(variable)) {
          if (step.power >= min_power) coefficients.add_row(step.lower, step.upper, delta);
        }
      }
    }
    return coefficients;
  }

  // As translate_coefficients, with one column per target, and also applies the targets' shifts.
  template <class Scalar>
  [[nodiscard]] Matrix<Scalar> transform_solution(Matrix<Scalar> coefficients,
                                                  const ColumnTransform& other) const {
    Matrix<Scalar> translated = translate_coefficients(std::move(coefficients), other);
    for (Index t = 0; t < target_count(); ++t)
      translated(0, t) += convert_precision<Scalar>(compute_offset(other, variable_count() + t));
    return translated;
  }
};

// Returns the exponent for a column of this magnitude, or 0 if its powers are safely in range.
inline int compute_scale_exponent(double magnitude, int degree) {
  const int exponent = get_exponent(magnitude);
  return std::abs(exponent) * degree <= 40 ? 0 : std::clamp(exponent, -1000, 1000);
}

inline int compute_weight_exponent(double max_weight) {
  return compute_scale_exponent(max_weight, 1) & ~1;
}

}  // namespace gramfit::detail
