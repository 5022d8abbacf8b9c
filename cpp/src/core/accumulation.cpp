#include "core/accumulation.hpp"

#include <algorithm>
#include <array>
#include <cmath>

namespace gramfit::detail {
namespace {

constexpr Index kSampleRows = 16;
// Gives an even sample that aliases with no period of the data.
constexpr double kGoldenRatio = 0.6180339887498949;
constexpr double kMaxMeanSquare = 0x1p600;  // beyond this, or its inverse, products may overflow
constexpr int kRecenteringPasses = 3;       // each gains 16 digits, only extreme weights need two
constexpr Index kTallRows = 10'000;

template <class Scalar>
double compute_mean(const MomentMatrix<Scalar>& moments, Index j) {
  return moments.transform.shift[j] +
         scale_by_power_of_two(moments.mean(j), moments.transform.exponent[j]);
}

// Whether each shift is within a few standard deviations of its mean, or equal in float64.
template <class Scalar>
bool is_centered(const MomentMatrix<Scalar>& moments) {
  double limit = 4.0;
  if (moments.transform.terms.degree() == 1) {
    limit = moments.rows >= kTallRows && moments.log_weights == 0 ? 256.0 : 16.0;
  }
  for (Index j = 0; j < moments.transform.columns(); ++j) {
    const double bias = square(moments.mean(j));
    if (bias <= limit * (moments.mean_square(j) - bias)) continue;
    if (compute_mean(moments, j) != moments.transform.shift[j]) return false;
  }
  return true;
}

template <class Scalar>
class BlockReader {
 public:
  BlockReader(const RowBlock& row_block, const PolynomialTerms& terms, const Context& context)
      : row_block_(row_block), terms_(terms), context_(context) {}

  [[nodiscard]] std::optional<MomentMatrix<Scalar>> compute_centered_moments() {
    std::optional<ColumnTransform> transform = make_transform_from_sample();
    MomentMatrix<Scalar> moments;
    if (transform) moments = compute_moment_matrix<Scalar>(row_block_, *transform, context_);
    if (!transform || !is_in_range(moments)) {
      row_block_.check_values();
      transform = make_transform_from_range();
      if (!transform) return std::nullopt;
      moments = compute_moment_matrix<Scalar>(row_block_, *transform, context_);
    }
    for (int pass = 0; pass < kRecenteringPasses && !is_centered(moments); ++pass) {
      for (Index j = 0; j < row_block_.width(); ++j) transform->shift[j] = compute_mean(moments, j);
      moments = compute_moment_matrix<Scalar>(row_block_, *transform, context_);
    }
    moments.storage_epsilon = row_block_.get_storage_epsilon();
    return moments;
  }

 private:
  // Whether nothing overflowed or underflowed.
  [[nodiscard]] bool is_in_range(const MomentMatrix<Scalar>& moments) const {
    if (!(moments.weight() > 0 && moments.weight() <= std::sqrt(kMaxMeanSquare))) return false;
    for (Index column = 0; column < moments.products.cols(); ++column) {
      const double mean_square = moments.diagonal(column) / moments.weight();
      if (mean_square != 0 && !(mean_square < kMaxMeanSquare && mean_square > 1 / kMaxMeanSquare)) {
        return false;
      }
    }
    // With a shift of 0, a sum of zero may come from values whose squares underflowed.
    RowBlock zero_columns{row_block_.rows, 0, {}, row_block_.weights};
    for (Index j = 0; j < row_block_.width(); ++j) {
      if (moments.mean_square(j) != 0 || moments.transform.shift[j] != 0) continue;
      zero_columns.columns.emplace_back(row_block_.columns[j]).run = 1;
    }
    if (zero_columns.columns.empty()) return true;
    const ColumnRange column_range = compute_column_ranges(zero_columns, context_);
    return std::ranges::min(column_range.minimum) >= 0 &&
           std::ranges::max(column_range.maximum) <= 0;
  }

  [[nodiscard]] std::optional<ColumnTransform> make_transform_from_sample() {
    std::array<Index, kSampleRows> rows{};
    Index count = 0;
    double max_weight = 0;
    for (Index i = 0; i < std::min(kSampleRows, row_block_.rows); ++i) {
      const double phase = static_cast<double>(i + 1) * kGoldenRatio;
      const double fraction = phase - static_cast<double>(static_cast<int>(phase));
      const Index row = row_block_.rows <= kSampleRows
                            ? i
                            : static_cast<Index>(fraction * static_cast<double>(row_block_.rows));
      max_weight = std::max(max_weight, row_block_.weight(row));
      if (row_block_.weight(row) > 0) rows[count++] = row;
      has_unit_weights_ =
          has_unit_weights_ && (row_block_.weight(row) == 0 || row_block_.weight(row) == 1);
    }
    if (count == 0 || !std::isfinite(max_weight)) return std::nullopt;
    ColumnTransform transform = make_weight_transform(max_weight);
    for (Index j = 0; j < row_block_.width(); ++j) {
      const double first = get_value(row_block_.columns[j], rows[0]);
      double sum = 0;
      double minimum = 0;
      double maximum = 0;
      for (Index i = 1; i < count; ++i) {
        const double difference = get_value(row_block_.columns[j], rows[i]) - first;
        sum += difference;
        minimum = std::min(minimum, difference);
        maximum = std::max(maximum, difference);
      }
      const double mean = sum / static_cast<double>(count);
      const double half_range = std::max(maximum - mean, mean - minimum);
      if (!std::isfinite(first + mean) || !std::isfinite(half_range)) return std::nullopt;
      set_column_transform(transform, j, first + mean, half_range);
    }
    return transform;
  }

  [[nodiscard]] std::optional<ColumnTransform> make_transform_from_range() const {
    const double max_weight = row_block_.compute_max_weight();
    if (max_weight == 0) return std::nullopt;
    const ColumnRange column_range = compute_column_ranges(row_block_, context_);
    ColumnTransform transform = make_weight_transform(max_weight);
    for (Index j = 0; j < row_block_.width(); ++j) {
      const double half_range = column_range.maximum[j] / 2 - column_range.minimum[j] / 2;
      set_column_transform(transform, j, column_range.minimum[j] + half_range, half_range);
    }
    return transform;
  }

  [[nodiscard]] ColumnTransform make_weight_transform(double max_weight) const {
    ColumnTransform transform = ColumnTransform::make_identity(terms_, row_block_.target_count());
    transform.weight_exponent = compute_weight_exponent(max_weight);
    return transform;
  }

  // A shift of 0 is subtracted exactly, and one with few bits usually is. Double-double kernels
  // are faster on exact values, and on tall data they have digits to spare.
  void set_column_transform(ColumnTransform& transform, Index j, double center,
                            double half_range) const {
    transform.exponent[j] =
        compute_scale_exponent(half_range > 0 ? half_range : center, terms_.degree());
    const bool prefers_zero = kIsDoubleDouble<Scalar> && terms_.degree() == 1 &&
                              row_block_.rows >= kTallRows && has_unit_weights_;
    if (std::abs(center) / (prefers_zero ? 4.0 : 0.25) <= half_range) return;
    const int grid_exponent = get_exponent(half_range) - 3;
    const double quantized = scale_by_power_of_two(
        std::rint(scale_by_power_of_two(center, -grid_exponent)), grid_exponent);
    transform.shift[j] = half_range > 0 && std::isfinite(quantized) ? quantized : center;
  }

  const RowBlock& row_block_;
  const PolynomialTerms& terms_;
  const Context& context_;
  bool has_unit_weights_ = true;  // the sample has no weight but 0 and 1
};

}  // namespace

template <class Scalar>
std::optional<MomentMatrix<Scalar>> accumulate_moments(const RowBlock& row_block,
                                                       const PolynomialTerms& terms,
                                                       const Context& context) {
  terms.check_size();
  return BlockReader<Scalar>(row_block, terms, context).compute_centered_moments();
}

template std::optional<MomentMatrix<double>> accumulate_moments(const RowBlock&,
                                                                const PolynomialTerms&,
                                                                const Context&);
template std::optional<MomentMatrix<DoubleDouble>> accumulate_moments(const RowBlock&,
                                                                      const PolynomialTerms&,
                                                                      const Context&);

}  // namespace gramfit::detail
