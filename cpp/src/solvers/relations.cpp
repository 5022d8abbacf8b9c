#include "solvers/relations.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <utility>

#include "core/cholesky.hpp"
#include "core/passes.hpp"

namespace gramfit::detail {
namespace {

constexpr int kMaxReweightings = 12;
constexpr double kMinRatio = 1e-3;  // keeps every constraint in the weighted problem

double compute_dot_product(const std::vector<double>& a, const std::vector<double>& b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0);
}

}  // namespace

RelationVerifier::RelationVerifier(const WitnessRows& witness, const ColumnTransform& transform,
                                   const Matrix<DoubleDouble>& gram, Margin margin)
    : panel_(witness, transform),
      terms_(transform.terms),
      storage_epsilon_(witness.storage_epsilon),
      gram_(gram),
      margin_(std::move(margin)) {}

bool RelationVerifier::verify_relation(Index column, std::span<const double> relation,
                                       const Matrix<DoubleDouble>& upper) const {
  const double bound = margin_(relation);
  std::vector<Index> kept;
  std::vector<Index> support;
  std::vector<int> is_rounded(storage_epsilon_.size());
  for (Index i = 0; i <= column; ++i) {
    if (i < column && upper(i, i).hi == 0) continue;
    kept.push_back(i);
    if (i > 0 && i < column && square(relation[i]) * gram_(i, i).hi <= bound) continue;
    support.push_back(i);
    if (i > 0 && storage_epsilon_[terms_.factor(i)] > 0) is_rounded[terms_.factor(i)] = 1;
  }
  // A sum of m rounded columns accumulates m rounding errors.
  const double count = std::reduce(is_rounded.begin(), is_rounded.end());
  const double scale = std::sqrt(std::max(count / 2, 1.0));
  // Most relations hold on their support, which is far cheaper to solve.
  return is_feasible(support, relation, scale) ||
         (support != kept && is_feasible(kept, relation, scale));
}

// Constraint i < rows is a witness row, and the last one is that of the moments.
bool RelationVerifier::is_feasible(const std::vector<Index>& columns, std::span<const double> start,
                                   double scale) const {
  const Index count = std::ssize(columns);
  auto combination =
      Matrix<DoubleDouble>::generate(count, 1, [&](Index i, Index) { return start[columns[i]]; });
  std::vector<double> multipliers(panel_.columns().cols() + 1, 1.0);
  std::vector<double> weights(multipliers.size());
  std::vector<double> relation(start.size());
  for (int iteration = 0; iteration < kMaxReweightings; ++iteration) {
    DoubleDouble residual{};
    for (Index i = 0; i < count; ++i) {
      relation[columns[i]] = combination(i, 0).hi;
      DoubleDouble product{};
      for (Index j = 0; j < count; ++j)
        product += gram_(columns[i], columns[j]) * combination(j, 0);
      residual += combination(i, 0) * product;
    }
    std::vector<double> squares = panel_.compute_residuals(relation);
    std::vector<double> bounds = panel_.compute_tolerances(relation);
    for (double& value : squares) value = square(value);
    for (double& value : bounds) value = square(scale * value);
    squares.push_back(std::max(residual.hi, 0.0));
    bounds.push_back(std::max(margin_(relation), 1e-300));
    if (std::ranges::equal(squares, bounds, std::less_equal{})) return true;
    if (compute_dot_product(weights, squares) > compute_dot_product(weights, bounds)) return false;
    for (std::size_t i = 0; i < weights.size(); ++i) {
      if (iteration > 0) multipliers[i] *= std::max(std::sqrt(squares[i] / bounds[i]), kMinRatio);
      weights[i] = multipliers[i] / bounds[i];
    }
    const double max_weight = std::ranges::max(weights);
    for (double& weight : weights) weight /= max_weight;
    combination = solve_weighted(columns, weights);
  }
  return true;
}

// Returns the k with last entry 1 that minimizes the weighted sum of the constraints' squares.
Matrix<DoubleDouble> RelationVerifier::solve_weighted(const std::vector<Index>& columns,
                                                      const std::vector<double>& weights) const {
  const Context context{1, {}};
  const Index count = std::ssize(columns);
  RowBlock row_block{panel_.columns().cols(), count, {}, {}};
  for (const Index j : columns) row_block.append(&panel_.columns()(j, 0), Type::float64, 1, 8, 8);
  row_block.weights = {reinterpret_cast<const char*>(weights.data()), 8, Type::float64};
  const auto identity = ColumnTransform::make_identity(PolynomialTerms(count), 0);
  const auto sums = compute_moment_matrix<DoubleDouble>(row_block, identity, context).products;
  const auto gram = Matrix<DoubleDouble>::generate(count, count, [&](Index i, Index j) {
    return gram_(columns[i], columns[j]) * weights.back() + sums(1 + i, 1 + j);
  });
  std::vector<double> pivot_tolerance(count, std::numeric_limits<double>::infinity());
  for (Index i = 0; i + 1 < count; ++i) pivot_tolerance[i] = square(kResolution) * gram(i, i).hi;
  const Matrix<DoubleDouble> upper = factorize_cholesky(gram, pivot_tolerance, context);
  const auto projection = [&](Index i, Index) { return -upper(i, count - 1); };
  Matrix<DoubleDouble> combination =
      solve_triangular(upper, Matrix<DoubleDouble>::generate(count, 1, projection), false, context);
  combination(count - 1, 0) = {1.0};
  return combination;
}

}  // namespace gramfit::detail
