#include "solvers/descent_coordinates.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "solvers/rank.hpp"

namespace gramfit::detail {
namespace {

constexpr double kTranslationError = 0x1p-48;  // relative to the summands

void zero_row_and_column(Matrix<double>& covariance, Index design_column) {
  for (Index j = 0; j < covariance.cols(); ++j) covariance(design_column, j) = 0;
  for (Index i = 0; i < covariance.rows(); ++i) covariance(i, design_column) = 0;
}

bool is_constant(const Matrix<double>& null_vectors, Index vector_index) {
  Index terms = 0;
  for (Index i = 1; i < null_vectors.rows(); ++i)
    terms += null_vectors(i, vector_index) != 0 ? 1 : 0;
  return terms == 1;
}

}  // namespace

template <class Scalar>
ColumnStatistics ColumnStatistics::from_moments(const MomentMatrix<Scalar>& moments,
                                                const Solution& exact, const Model& model) {
  const ColumnTransform& transform = moments.transform;
  const Index size = moments.design_column_count();
  const Index width = moments.products.cols();
  const double weight = moments.weight();
  const auto means = Matrix<Scalar>::generate(
      width, 1, [&](Index j, Index) { return moments.products(0, j) / moments.products(0, 0); });
  // Center before unshifting: the constant drops out, so the translation causes no cancellation.
  auto covariance = Matrix<double>::generate(size, width, [&](Index i, Index j) {
    return to_float64(moments.products(i, j) - moments.products(0, i) * means(j, 0)) / weight;
  });
  for (Index i = 0; i < size; ++i) {
    if (i == 0 || covariance(i, i) <= kDoubleDoubleTolerance * moments.diagonal(i) / weight) {
      zero_row_and_column(covariance, i);
    }
  }
  const auto offset = [&](Index column) {
    return scale_by_power_of_two(transform.shift[column], -transform.exponent[column]);
  };
  // Bounds on the summands of each unshifted standard deviation and mean.
  auto bounds = Matrix<double>::generate(size, 2, [&](Index i, Index j) {
    return j == 0 ? std::sqrt(covariance(i, i)) : std::abs(to_float64(means(i, 0)));
  });
  transform.translate_monomials(bounds, [&](Index column) { return std::abs(offset(column)); });
  auto translated_means = Matrix<double>::convert(means);
  transform.translate_monomials(translated_means, offset);
  if (transform.terms.degree() > 1) {
    transform.translate_monomials(covariance, offset);
    Matrix<double> transposed = covariance.transposed();
    transform.translate_monomials(transposed, offset);
    covariance = transposed.transposed();
  }

  // Treat variance from rounding error as zero. Scaled to 1, it would make the Hessian indefinite.
  for (Index i = 1; i < size; ++i) {
    if (covariance(i, i) > kTranslationError * square(bounds(i, 0))) continue;
    zero_row_and_column(covariance, i);
    if (std::abs(translated_means(i, 0)) <= kTranslationError * (bounds(i, 0) + bounds(i, 1))) {
      translated_means(i, 0) = 0;
    }
  }
  for (Index k = 0; model.intercept && k < std::ssize(exact.redundant); ++k) {
    if (is_constant(exact.null_vectors, k)) zero_row_and_column(covariance, 1 + exact.redundant[k]);
  }

  ColumnStatistics statistics{weight,
                              {translated_means.data(), translated_means.data() + size},
                              {},
                              {},
                              std::move(covariance)};
  for (Index t = 0; t < moments.target_count(); ++t) {
    statistics.target_mean.push_back(translated_means(size + t, 0) +
                                     offset(transform.variable_count() + t));
    statistics.target_variance.push_back(moments.compute_total_squares(t, true) / weight);
  }
  return statistics;
}

template ColumnStatistics ColumnStatistics::from_moments(const MomentMatrix<double>&,
                                                         const Solution&, const Model&);
template ColumnStatistics ColumnStatistics::from_moments(const MomentMatrix<DoubleDouble>&,
                                                         const Solution&, const Model&);

ColumnRange compute_design_range(const RowBlock& row_block, const ColumnTransform& transform,
                                 const Context& context) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const Index size = transform.design_column_count();
  ColumnRange column_range{std::vector(size, kInfinity), std::vector(size, -kInfinity)};
  std::vector<double> values(size, 1.0);
  const auto update_range = [&](auto get_variable) {
    for (Index i = 1; i < size; ++i) {
      const Index variable = transform.terms.factor(i);
      values[i] = values[transform.terms.parent(i)] *
                  scale_by_power_of_two(get_variable(variable), -transform.exponent[variable]);
    }
    for (Index i = 0; i < size; ++i) {
      column_range.minimum[i] = std::min(column_range.minimum[i], values[i]);
      column_range.maximum[i] = std::max(column_range.maximum[i], values[i]);
    }
  };
  if (transform.terms.degree() == 1) {
    const ColumnRange columns = compute_column_ranges(row_block, context);
    update_range([&](Index j) { return columns.minimum[j]; });
    update_range([&](Index j) { return columns.maximum[j]; });
    return column_range;
  }
  for (Index row = 0; row < row_block.rows; ++row) {
    if (row_block.weight(row) > 0)
      update_range([&](Index j) { return get_value(row_block.columns[j], row); });
  }
  return column_range;
}

StandardizedCoordinates::StandardizedCoordinates(const ColumnTransform& transform,
                                                 const ColumnStatistics& statistics,
                                                 const ColumnRange& column_range,
                                                 const Model& model,
                                                 const GradientDescent& settings)
    : centered(model.intercept && settings.scaling != Scaling::none),
      center(transform.design_column_count()),
      scale(transform.design_column_count(), 1.0),
      offset(transform.design_column_count()),
      penalty(compute_ridge_penalty(transform, model.ridge)) {
  offset[0] = model.intercept ? 1.0 : 0.0;
  for (Index i = 1; i < design_column_count(); ++i) {
    (centered ? center : offset)[i] = statistics.mean[i];
    penalty[i] /= statistics.weight;
    if (settings.scaling == Scaling::none) {
      scale[i] = scale_by_power_of_two(1.0, -transform.design_exponent(i));
      continue;
    }
    double size = std::sqrt(statistics.variance(i) + square(offset[i]));
    if (settings.scaling == Scaling::range && size > 0) {
      const double minimum =
          centered ? column_range.minimum[i] : std::min(column_range.minimum[i], 0.0);
      const double maximum =
          centered ? column_range.maximum[i] : std::max(column_range.maximum[i], 0.0);
      if (maximum > minimum) size = maximum - minimum;
    }
    // Include the penalty, or a column of small scale would force a tiny learning rate.
    if (!settings.learning_rate) size = std::sqrt(square(size) + penalty[i]);
    if (size > 0) scale[i] = size;
  }
  hessian =
      Matrix<double>::generate(design_column_count(), design_column_count(), [&](Index i, Index j) {
        const double unscaled = statistics.covariance(i, j) + offset[i] * offset[j];
        return (i == j ? unscaled + penalty[i] : unscaled) / scale[i] / scale[j];
      });
  for (Index i = 0; i < design_column_count(); ++i) {
    if (!std::isfinite(hessian(i, i))) {
      throw std::invalid_argument(
          "The terms are too large for descent without scaling. Use the default scaling.");
    }
  }
}

void StandardizedCoordinates::to_point(double* values) const {
  double value_at_center = 0;
  for (Index i = 1; i < design_column_count(); ++i) {
    value_at_center += center[i] * values[i];
    values[i] *= scale[i];
  }
  values[0] += value_at_center;
}

void StandardizedCoordinates::to_coefficients(double* values) const {
  double value_at_center = 0;
  for (Index i = 1; i < design_column_count(); ++i) {
    values[i] /= scale[i];
    value_at_center += center[i] * values[i];
  }
  values[0] -= value_at_center;
}

}  // namespace gramfit::detail
