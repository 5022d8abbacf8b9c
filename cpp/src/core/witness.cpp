#include "core/witness.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>

#include "core/cholesky.hpp"
#include "core/passes.hpp"

namespace gramfit::detail {
namespace {

// Added to each nonzero epsilon: rows are evaluated in float64.
constexpr double kFloat64Allowance = 0x1p-50;
constexpr Index kMinSampleRows = 256;
constexpr Index kScanRows = 512;  // per panel, which then stays in cache
constexpr int kSearchRounds = 3;
constexpr double kRegularization = 1e-12;  // times the diagonal: keeps a Gram matrix definite
constexpr double kConclusiveRatio = 10.0;  // of the residual norm to the tolerance norm
// Rounding below this part of a column's standard deviation is near the resolution of the moments.
constexpr double kNegligibleRounding = 1e-13;
constexpr double kExtremeWeightRatio = 1e4;  // of their arithmetic to their geometric mean

Index count_rows(const WitnessRows& witness) {
  return std::ssize(witness.values) / std::max<Index>(std::ssize(witness.storage_epsilon), 1);
}

void append_row(WitnessRows& witness, const RowBlock& row_block, Index row) {
  for (Index j = 0; j < row_block.variable_count; ++j) {
    witness.values.push_back(get_value(row_block.columns[j], row));
  }
}

// sums += factor * row `row` of `matrix`.
void add_scaled_row(std::vector<double>& sums, double factor, const Matrix<double>& matrix,
                    Index row) {
  if (factor == 0) return;
  for (Index i = 0; i < matrix.cols(); ++i) sums[i] += factor * matrix(row, i);
}

double sum_squares(const std::vector<double>& values) {
  return std::transform_reduce(values.begin(), values.end(), values.begin(), 0.0);
}

// Shifts each variable to its median, and scales it by its range.
ColumnTransform make_transform(const WitnessRows& witness, const PolynomialTerms& terms) {
  ColumnTransform transform = ColumnTransform::make_identity(terms, 0);
  std::vector<double> column(count_rows(witness));
  for (Index j = 0; j < terms.variable_count(); ++j) {
    for (Index i = 0; i < std::ssize(column); ++i) {
      column[i] = witness.values[i * terms.variable_count() + j];
    }
    std::ranges::sort(column);
    const double shift = transform.shift[j] = column[column.size() / 2];
    const double range = std::max(column.back() / 2 - shift / 2, shift / 2 - column.front() / 2);
    transform.exponent[j] = std::clamp(get_exponent(range > 0 ? range : shift), -1000, 1000);
  }
  return transform;
}

// The regressions of each design column on the earlier ones that leave only rounding.
std::vector<std::vector<double>> propose_relations(const WitnessRows& witness,
                                                   const ColumnTransform& transform,
                                                   const Context& context) {
  const Index size = transform.design_column_count();
  auto gram = compute_moment_matrix<double>(witness.make_row_block(), transform, context).products;
  std::vector<bool> is_zero(size);
  for (Index i = 0; i < size; ++i) {
    is_zero[i] = gram(i, i) == 0;
    gram(i, i) += is_zero[i] ? 1.0 : kRegularization * gram(i, i);
  }
  const Matrix<double> upper = factorize_cholesky(gram, std::vector<double>(size), context);
  const auto pivots = [&](Index i, Index j) { return i == j ? upper(i, i) : 0.0; };
  const Matrix<double> regressions =
      solve_triangular(upper, Matrix<double>::generate(size, size, pivots), false, context)
          .transposed();
  const RowPanel panel(witness, transform);
  std::vector<std::vector<double>> relations;
  for (Index i = 1; i < size; ++i) {
    const std::span relation(&regressions(i, 0), static_cast<std::size_t>(size));
    if ((is_zero[i] && witness.storage_epsilon[transform.terms.factor(i)] > 0) ||
        sum_squares(panel.compute_residuals(relation)) <
            square(kConclusiveRatio) * sum_squares(panel.compute_rounding_errors(relation))) {
      relations.emplace_back(relation.begin(), relation.end());
    }
  }
  return relations;
}

// The rows that violate one relation most, by three scores. Witness rows have the index -1.
struct WorstRows {
  std::array<double, 3> scores{};
  std::array<Index, 3> rows{-1, -1, -1};
  double mean_tolerance = 0;

  void update(const RowPanel& panel, std::span<const double> relation,
              const std::vector<Index>& indices) {
    const std::vector<double> residuals = panel.compute_residuals(relation);
    const std::vector<double> tolerances = panel.compute_tolerances(relation);
    if (mean_tolerance == 0) {
      mean_tolerance =
          std::reduce(tolerances.begin(), tolerances.end()) / static_cast<double>(indices.size());
    }
    for (std::size_t i = 0; i < indices.size(); ++i) {
      if (std::abs(residuals[i]) <= tolerances[i]) continue;
      // The error of the relation itself dominates the plain ratio in rows near zero.
      const double damped = residuals[i] / (tolerances[i] + mean_tolerance);
      const std::array candidates{std::abs(residuals[i]) / tolerances[i], damped, -damped};
      for (std::size_t kind = 0; kind < scores.size(); ++kind) {
        if (!(candidates[kind] > scores[kind])) continue;
        scores[kind] = candidates[kind];
        rows[kind] = indices[i];
      }
    }
  }
};

// Returns the rows of `row_block` that violate a relation more than any witness row does.
std::vector<Index> find_violations(const WitnessRows& witness, const RowBlock& row_block,
                                   const ColumnTransform& transform,
                                   const std::vector<std::vector<double>>& relations) {
  std::vector<WorstRows> worst(relations.size());
  WitnessRows candidates = witness;
  std::vector<Index> indices(count_rows(witness), -1);
  for (Index row = 0; !indices.empty();) {
    const RowPanel panel(candidates, transform);
    for (std::size_t r = 0; r < worst.size(); ++r) worst[r].update(panel, relations[r], indices);
    candidates.values.clear();
    indices.clear();
    for (; row < row_block.rows && std::ssize(indices) < kScanRows; ++row) {
      if (!(row_block.weight(row) > 0)) continue;
      append_row(candidates, row_block, row);
      indices.push_back(row);
    }
  }
  for (const WorstRows& entry : worst) {
    std::ranges::copy_if(entry.rows, std::back_inserter(indices), [](Index i) { return i >= 0; });
  }
  std::ranges::sort(indices);
  indices.erase(std::unique(indices.begin(), indices.end()), indices.end());
  return indices;
}

}  // namespace

RowBlock WitnessRows::make_row_block() const {
  const Index count = std::ssize(storage_epsilon);
  RowBlock row_block{count_rows(*this), count, {}, {}};
  row_block.append(values.data(), Type::float64, count, count * 8, 8);
  return row_block;
}

void WitnessRows::add_rows(const RowBlock& row_block, const PolynomialTerms& terms,
                           const Context& context) {
  if (is_conclusive) return;
  Index active_count = row_block.weights ? 0 : row_block.rows;
  for (Index row = 0; row_block.weights && row < row_block.rows; ++row) {
    active_count += row_block.weight(row) > 0 ? 1 : 0;
  }
  const Index sample_size = std::max(kMinSampleRows, 2 * terms.design_column_count());
  const Index count = std::clamp<Index>(sample_size - count_rows(*this), 0, active_count);
  for (Index row = 0, position = 0, taken = 0; taken < count; ++row) {
    if (!(row_block.weight(row) > 0) || position++ * count < taken * active_count) continue;
    append_row(*this, row_block, row);
    ++taken;
  }
  for (int round = 0; count < active_count && round < kSearchRounds; ++round) {
    const ColumnTransform transform = make_transform(*this, terms);
    const auto relations = propose_relations(*this, transform, context);
    is_conclusive = relations.empty();
    if (is_conclusive) return;
    const std::vector<Index> violations = find_violations(*this, row_block, transform, relations);
    if (violations.empty()) return;
    for (const Index row : violations) append_row(*this, row_block, row);
  }
}

WitnessRows select_witness_rows(const RowBlock& row_block, const PolynomialTerms& terms,
                                const Context& context) {
  WitnessRows witness{{}, row_block.get_storage_epsilon()};
  witness.add_rows(row_block, terms, context);
  return witness;
}

std::optional<WitnessRows> merge_witness_rows(std::optional<WitnessRows> left,
                                              const std::optional<WitnessRows>& right,
                                              const PolynomialTerms& terms) {
  if (!left || !right) return left ? left : right;
  for (std::size_t j = 0; j < right->storage_epsilon.size(); ++j) {
    if (left->storage_epsilon[j] >= right->storage_epsilon[j]) continue;
    left->storage_epsilon[j] = right->storage_epsilon[j];
    left->is_conclusive = false;
  }
  if (right->is_conclusive && right->storage_epsilon == left->storage_epsilon) return right;
  left->add_rows(right->make_row_block(), terms, {1, {}});
  return left;
}

bool has_extreme_weights(const MomentMatrix<DoubleDouble>& moments) {
  const auto rows = static_cast<double>(moments.rows);
  const double log_mean =
      std::log(moments.weight() / rows) + moments.transform.weight_exponent * std::numbers::ln2;
  return log_mean - moments.log_weights / rows > std::log(kExtremeWeightRatio);
}

bool needs_witness(const MomentMatrix<DoubleDouble>& moments) {
  const ColumnTransform& transform = moments.transform;
  for (Index j = 0; j < transform.variable_count(); ++j) {
    const double variance = std::max(moments.mean_square(j) - square(moments.mean(j)), 0.0);
    const double mean =
        moments.mean(j) + scale_by_power_of_two(transform.shift[j], -transform.exponent[j]);
    const double error = square(moments.storage_epsilon[j]) * (variance + square(mean));
    if (error > square(kNegligibleRounding) * variance) return true;
  }
  return has_extreme_weights(moments);
}

RowPanel::RowPanel(const WitnessRows& witness, const ColumnTransform& transform)
    : terms_(transform.terms),
      columns_(terms_.design_column_count(), count_rows(witness)),
      errors_(terms_.variable_count(), count_rows(witness)),
      magnitudes_(terms_.design_column_count(), 1.0) {
  const Index row_count = columns_.cols();
  const Index variable_count = terms_.variable_count();
  std::fill_n(columns_.data(), row_count, 1.0);
  for (Index j = 0; j < variable_count; ++j) {
    const double scale = scale_by_power_of_two(1.0, -transform.exponent[j]);
    const double shift = transform.shift[j] * scale;
    const double epsilon = witness.storage_epsilon[j];
    for (Index i = 0; i < row_count; ++i) {
      const double value = witness.values[i * variable_count + j];
      const bool is_rounded = epsilon > 0 || std::abs(value) >= 0x1p53;
      columns_(1 + j, i) = value * scale - shift;
      errors_(j, i) = is_rounded ? std::abs(value * scale) * (epsilon + kFloat64Allowance) : 0.0;
    }
  }
  for (Index column = 1; column < columns_.rows(); ++column) {
    const Index parent = terms_.parent(column);
    const Index factor = 1 + terms_.factor(column);
    double magnitude = 0;
    for (Index i = 0; i < row_count; ++i) {
      columns_(column, i) = columns_(parent, i) * columns_(factor, i);
      magnitude = std::max(magnitude, std::abs(columns_(column, i)));
    }
    magnitudes_[column] = magnitude;
  }
}

std::vector<double> RowPanel::compute_residuals(std::span<const double> relation) const {
  std::vector<double> residuals(columns_.cols());
  for (Index j = 0; j < columns_.rows(); ++j) add_scaled_row(residuals, relation[j], columns_, j);
  return residuals;
}

std::vector<double> RowPanel::compute_rounding_errors(std::span<const double> relation) const {
  std::vector<double> total(columns_.cols());
  for (Index j = 0; j < terms_.variable_count(); ++j) {
    if (terms_.degree() == 1) {
      add_scaled_row(total, std::abs(relation[1 + j]), errors_, j);
      continue;
    }
    std::vector<double> derivative(total.size());
    for (const auto& [upper, lower, power] : terms_.derivatives(j)) {
      add_scaled_row(derivative, relation[upper] * power, columns_, lower);
    }
    for (Index i = 0; i < errors_.cols(); ++i) total[i] += errors_(j, i) * std::abs(derivative[i]);
  }
  return total;
}

std::vector<double> RowPanel::compute_tolerances(std::span<const double> relation) const {
  double magnitude = 0;
  for (Index j = 0; j < columns_.rows(); ++j) magnitude += magnitudes_[j] * std::abs(relation[j]);
  std::vector<double> tolerances = compute_rounding_errors(relation);
  for (double& tolerance : tolerances) tolerance += std::max(kResolution * magnitude, 1e-150);
  return tolerances;
}

}  // namespace gramfit::detail
