#include "core/moment_matrix.hpp"

#include <algorithm>
#include <cmath>

namespace gramfit::detail {
namespace {

// Returns a transform that centers and scales the union of the rows of `a` and `b`.
template <class Scalar>
ColumnTransform compute_joint_transform(const MomentMatrix<Scalar>& a,
                                        const MomentMatrix<Scalar>& b) {
  ColumnTransform joint = a.transform;
  joint.weight_exponent = std::max(a.transform.weight_exponent, b.transform.weight_exponent);
  const auto weight = [&](const MomentMatrix<Scalar>& part) {
    return scale_by_power_of_two(part.weight(),
                                 part.transform.weight_exponent - joint.weight_exponent);
  };
  // Update from the part with more weight, so that a constant column keeps its exact value.
  const MomentMatrix<Scalar>& dominant = weight(a) >= weight(b) ? a : b;
  const MomentMatrix<Scalar>& minor = &dominant == &a ? b : a;
  for (Index j = 0; j < joint.columns(); ++j) {
    const auto mean = [j](const MomentMatrix<Scalar>& part) {
      return part.transform.shift[j] +
             scale_by_power_of_two(part.mean(j), part.transform.exponent[j]);
    };
    const auto size = [j](const MomentMatrix<Scalar>& part) {
      return scale_by_power_of_two(std::sqrt(part.mean_square(j)), part.transform.exponent[j]);
    };
    const double half_difference = mean(minor) / 2 - mean(dominant) / 2;
    joint.shift[j] =
        mean(dominant) + 2 * (weight(minor) / (weight(a) + weight(b)) * half_difference);
    const double magnitude = std::max({size(a), size(b), std::abs(half_difference)});
    joint.exponent[j] =
        compute_scale_exponent(magnitude > 0 ? magnitude : joint.shift[j], joint.terms.degree());
  }
  return joint;
}

}  // namespace

template <class Scalar>
auto MomentMatrix<Scalar>::compute_residual_products(const Matrix<Scalar>& coefficients) const
    -> Residuals {
  const Index size = design_column_count();
  Residuals result{Matrix<Scalar>(size, target_count()), std::vector<double>(target_count())};
  std::vector<Scalar> remainder(size);
  for (Index t = 0; t < target_count(); ++t) {
    for (Index i = 0; i < size; ++i) remainder[i] = cross(i, t);
    for (Index k = 0; k < size; ++k) {
      const Scalar coefficient = coefficients(k, t);
      const Scalar* row = &products(k, 0);
      for (Index i = 0; i < size; ++i) remainder[i] -= row[i] * coefficient;
    }
    Scalar total = squares(0, t);
    for (Index i = 0; i < size; ++i) {
      result.cross_products(i, t) = remainder[i];
      total -= coefficients(i, t) * (cross(i, t) + remainder[i]);
    }
    result.squares[t] = to_float64(total);
  }
  return result;
}

template <class Scalar>
double MomentMatrix<Scalar>::compute_total_squares(Index t, bool centered) const {
  const Scalar center = cross(0, t) / products(0, 0);
  const double centered_squares = std::max(to_float64(squares(0, t) - cross(0, t) * center), 0.0);
  if (centered) return centered_squares;
  const double shift = scale_by_power_of_two(transform.shift[transform.variable_count() + t],
                                             -transform.target_exponent(t));
  return centered_squares + weight() * square(to_float64(center + shift));
}

template <class Scalar>
MomentMatrix<Scalar> MomentMatrix<Scalar>::apply_transform(const ColumnTransform& other) const {
  const Index size = design_column_count();
  const Index panel_width = size + target_count();
  const int weight_change = transform.weight_exponent - other.weight_exponent;
  std::vector<int> exponent_change(panel_width);
  for (Index i = 0; i < panel_width; ++i) {
    exponent_change[i] =
        i < size ? transform.design_exponent(i) - other.design_exponent(i)
                 : transform.target_exponent(i - size) - other.target_exponent(i - size);
  }
  const auto rescaled = [&](Index i, Index j) {
    return scale_by_power_of_two(products(i, j),
                                 exponent_change[i] + exponent_change[j] + weight_change);
  };
  MomentMatrix result{
      other,      Matrix<Scalar>::generate(size, panel_width, rescaled), squares,
      rows,       scale_by_power_of_two(max_weight, weight_change),      storage_epsilon,
      log_weights};

  ColumnTransform source = other;
  source.shift = transform.shift;
  const auto offset = [&](Index j) {
    return convert_precision<Scalar>(source.compute_offset(other, j));
  };
  for (Index t = 0; t < target_count(); ++t) {
    const Scalar delta = offset(transform.variable_count() + t);
    result.squares(0, t) =
        scale_by_power_of_two(squares(0, t), 2 * exponent_change[size + t] + weight_change) +
        delta * (result.cross(0, t) * 2.0 + delta * result.products(0, 0));
    for (Index i = 0; i < size; ++i) result.products(i, size + t) += result.products(i, 0) * delta;
  }
  other.translate_monomials(result.products, offset);
  auto gram =
      Matrix<Scalar>::generate(size, size, [&](Index i, Index j) { return result.products(j, i); });
  other.translate_monomials(gram, offset);
  for (Index i = 0; i < size; ++i) std::copy_n(&gram(i, 0), size, &result.products(i, 0));
  return result;
}

template <class Scalar>
MomentMatrix<Scalar> MomentMatrix<Scalar>::merge(const MomentMatrix& other) const {
  const ColumnTransform joint = compute_joint_transform(*this, other);
  MomentMatrix total = apply_transform(joint);
  const MomentMatrix added = other.apply_transform(joint);
  for (Index i = 0; i < design_column_count(); ++i) {
    for (Index j = 0; j < products.cols(); ++j) total.products(i, j) += added.products(i, j);
  }
  for (Index t = 0; t < target_count(); ++t) total.squares(0, t) += added.squares(0, t);
  for (Index j = 0; j < transform.variable_count(); ++j) {
    total.storage_epsilon[j] = std::max(storage_epsilon[j], other.storage_epsilon[j]);
  }
  total.log_weights += other.log_weights;
  total.rows += added.rows;
  total.max_weight = std::max(total.max_weight, added.max_weight);
  return total;
}

template struct MomentMatrix<double>;
template struct MomentMatrix<DoubleDouble>;

}  // namespace gramfit::detail
