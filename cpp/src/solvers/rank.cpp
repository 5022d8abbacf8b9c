#include "solvers/rank.hpp"

#include <algorithm>
#include <limits>
#include <optional>

#include "core/cholesky.hpp"
#include "core/passes.hpp"
#include "solvers/relations.hpp"

namespace gramfit::detail {
namespace {

// In machine epsilons, as a root mean square over rows: allows for a few operations per value.
constexpr double kRoundingErrorFactor = 2.0;
constexpr int kMaxSweeps = 8;  // each one decides at least the first undecided column
// Of a null vector's entry, in squares, relative to its residual.
constexpr double kMaxShareError = 64.0;
// The later ones correct for rounding the null vectors to float64.
constexpr int kProjectionPasses = 3;
constexpr double kExcluded = std::numeric_limits<double>::infinity();  // as a pivot tolerance

// The residual sum of squares of `column`, regressed on the earlier kept ones.
template <class Scalar>
double compute_column_residual(const Matrix<Scalar>& gram, const Matrix<Scalar>& upper,
                               Index column) {
  Scalar residual = gram(column, column);
  for (Index i = 0; i < column; ++i) residual -= upper(i, column) * upper(i, column);
  return std::max(to_float64(residual), 0.0);
}

// Each of `columns` minus its projection on the earlier kept ones, as coefficients.
template <class Scalar>
Matrix<DoubleDouble> regress_columns(const Matrix<Scalar>& upper, const std::vector<Index>& columns,
                                     const Context& context) {
  const auto projections = Matrix<Scalar>::generate(
      upper.rows(), std::ssize(columns),
      [&](Index i, Index c) { return i < columns[c] ? -upper(i, columns[c]) : Scalar{}; });
  auto relations =
      Matrix<DoubleDouble>::convert(solve_triangular(upper, projections, false, context));
  for (Index c = 0; c < std::ssize(columns); ++c) relations(columns[c], c) = {1.0};
  return relations;
}

// Returns `pivot_tolerance` with kExcluded for each column that has no pivot in `gram`, less the
// resolution of `diagonal`.
std::vector<double> exclude_dependent_columns(Matrix<DoubleDouble> gram,
                                              const std::vector<double>& diagonal,
                                              std::vector<double> pivot_tolerance,
                                              const Context& context) {
  for (Index i = 0; i < gram.rows(); ++i) gram(i, i) -= kDoubleDoubleTolerance * diagonal[i];
  const Matrix<DoubleDouble> trial = factorize_cholesky(gram, pivot_tolerance, context);
  for (Index i = 0; i < gram.rows(); ++i) pivot_tolerance[i] = trial(i, i).hi == 0 ? kExcluded : 0;
  return pivot_tolerance;
}

}  // namespace

template <class Scalar>
RoundingErrorBound<Scalar>::RoundingErrorBound(const MomentMatrix<Scalar>& moments)
    : moments_(moments),
      variance_(moments.transform.variable_count()),
      diagonal_(moments.design_column_count()) {
  const ColumnTransform& transform = moments.transform;
  const double other_weight =
      std::max(to_float64(moments.products(0, 0) - moments.max_weight), 0.0);
  const double weight_ratio = other_weight > 0 ? moments.weight() / other_weight : 0.0;
  for (Index j = 0; j < transform.variable_count(); ++j) {
    const double mean = moments.mean(j);
    const double stored_square =
        std::max(moments.mean_square(j) - square(mean), 0.0) * weight_ratio +
        square(mean + scale_by_power_of_two(transform.shift[j], -transform.exponent[j]));
    variance_[j] = square(kRoundingErrorFactor * moments.storage_epsilon[j]) * stored_square;
    if (transform.terms.degree() == 1) {
      diagonal_[1 + j] = variance_[j] * other_weight;
      continue;
    }
    for (const auto& [upper, lower, power] : transform.terms.derivatives(j)) {
      diagonal_[upper] += variance_[j] * square(power) * compute_product(lower, lower);
    }
  }
}

// A fit interpolates a row of dominant weight, so that row's rounding leaves no residual. The row
// with the largest weight is taken to lie at the mean, and is left out.
template <class Scalar>
double RoundingErrorBound<Scalar>::compute_product(Index i, Index j) const {
  const Matrix<Scalar>& products = moments_.products;
  const Scalar at_mean = (products(0, i) / products(0, 0)) * (products(0, j) / products(0, 0));
  return to_float64(products(i, j) - at_mean * moments_.max_weight);
}

template <class Scalar>
void RoundingErrorBound<Scalar>::subtract_from(Matrix<Scalar>& gram) const {
  const PolynomialTerms& terms = moments_.transform.terms;
  for (Index j = 0; j < terms.variable_count(); ++j) {
    if (terms.degree() == 1) {
      gram(1 + j, 1 + j) -= diagonal_[1 + j];
      continue;
    }
    for (const PolynomialTerms::Derivative& a : terms.derivatives(j)) {
      for (const PolynomialTerms::Derivative& b : terms.derivatives(j)) {
        gram(a.upper, b.upper) -=
            variance_[j] * (a.power * b.power) * compute_product(a.lower, b.lower);
      }
    }
  }
  // kᵀNk cancels for an exact relation, and N's own float64 error must not make it negative.
  for (Index i = 0; i < gram.rows(); ++i) gram(i, i) -= kResolution * diagonal_[i];
}

template <class Scalar>
double RoundingErrorBound<Scalar>::compute_quadratic_form(std::span<const double> relation) const {
  const PolynomialTerms& terms = moments_.transform.terms;
  double total = 0;
  for (std::size_t i = 0; i < relation.size(); ++i) total += diagonal_[i] * square(relation[i]);
  if (terms.degree() == 1) return total;
  total *= kResolution;
  for (Index j = 0; j < terms.variable_count(); ++j) {
    for (const PolynomialTerms::Derivative& a : terms.derivatives(j)) {
      for (const PolynomialTerms::Derivative& b : terms.derivatives(j)) {
        total += variance_[j] * (a.power * relation[a.upper]) * (b.power * relation[b.upper]) *
                 compute_product(a.lower, b.lower);
      }
    }
  }
  return total;
}

template class RoundingErrorBound<double>;
template class RoundingErrorBound<DoubleDouble>;

RankDecision decide_rank(const MomentMatrix<DoubleDouble>& moments,
                         const Matrix<DoubleDouble>& gram, const std::vector<double>& diagonal,
                         bool intercept,
                         const std::function<std::optional<WitnessRows>()>& get_witness,
                         const Context& context) {
  const Index size = gram.rows();
  const RoundingErrorBound<DoubleDouble> error_bound(moments);
  const auto compute_resolution = [&](std::span<const double> relation) {
    double total = 0;
    for (Index i = 0; i < size; ++i) total += diagonal[i] * square(relation[i]);
    return kDoubleDoubleTolerance * total;
  };
  const auto compute_margin = [&](std::span<const double> relation) {
    return error_bound.compute_quadratic_form(relation) + compute_resolution(relation);
  };
  std::vector<double> tolerance(size);
  tolerance[0] = intercept ? 0.0 : kExcluded;
  const auto factorize = [&](Matrix<DoubleDouble> trial) {
    tolerance = exclude_dependent_columns(std::move(trial), diagonal, tolerance, context);
    return factorize_cholesky(gram, tolerance, context);
  };
  Matrix<DoubleDouble> reduced = gram;
  error_bound.subtract_from(reduced);
  RankDecision decision{factorize(std::move(reduced))};

  std::optional<RelationVerifier> verifier;
  for (int sweep = 0; sweep < kMaxSweeps; ++sweep) {
    const Matrix<DoubleDouble>& upper = decision.upper;
    // Once a column is restored, a later one that was kept may depend on it.
    std::vector<Index> columns;
    for (Index i = 1; i < size; ++i) {
      if (decision.is_revised || upper(i, i).hi == 0) columns.push_back(i);
    }
    if (columns.empty()) break;
    const auto relations =
        Matrix<double>::convert(regress_columns(upper, columns, context)).transposed();
    bool is_changed = false;
    for (Index c = 0; c < std::ssize(columns); ++c) {
      const Index column = columns[c];
      const std::span relation(&relations(c, 0), static_cast<std::size_t>(size));
      const double residual = compute_column_residual(gram, upper, column);
      const bool was_dropped = upper(column, column).hi == 0;
      const bool is_exact = residual <= compute_resolution(relation);
      bool is_dropped = was_dropped || residual <= compute_margin(relation);
      if (is_dropped && (!is_exact || has_extreme_weights(moments))) {
        if (!verifier) {
          const std::optional<WitnessRows> witness = get_witness();
          if (!witness) return decision;
          verifier.emplace(*witness, moments.transform, gram, compute_margin);
        }
        is_dropped = verifier->verify_relation(column, relation, upper);
        if (is_exact && !is_dropped) {
          throw std::invalid_argument(
              "The weights differ too much: rows of large weight leave a coefficient undetermined, "
              "and the other rows are lost in rounding. Reduce the largest weights.");
        }
      }
      tolerance[column] = is_dropped ? kExcluded : 0.0;
      is_changed = is_changed || is_dropped != was_dropped;
    }
    if (!is_changed) break;
    decision = {factorize(gram), true};
  }
  return decision;
}

void clear_unused_epsilons(MomentMatrix<DoubleDouble>& moments,
                           const Matrix<double>& null_vectors) {
  const PolynomialTerms& terms = moments.transform.terms;
  std::vector<double> used(moments.storage_epsilon.size());
  for (Index column = 1; column < null_vectors.rows(); ++column) {
    for (Index d = 0; d < null_vectors.cols(); ++d) {
      for (Index i = column; null_vectors(column, d) != 0 && i > 0; i = terms.parent(i)) {
        used[terms.factor(i)] = moments.storage_epsilon[terms.factor(i)];
      }
    }
  }
  moments.storage_epsilon = std::move(used);
}

void check_unshifted_rank(const MomentMatrix<DoubleDouble>& moments,
                          const Matrix<DoubleDouble>& gram, const std::vector<double>& diagonal,
                          const Context& context) {
  Matrix<DoubleDouble> shifted = moments.products;
  // Variation in a float64 column's last few bits is not worth a refusal.
  MomentMatrix<DoubleDouble> coarse = moments;
  for (double& epsilon : coarse.storage_epsilon) {
    if (epsilon > 0) epsilon = std::max(epsilon, kResolution);
  }
  RoundingErrorBound<DoubleDouble>(coarse).subtract_from(shifted);
  std::vector<double> squares(diagonal.size());
  for (Index i = 0; i < gram.rows(); ++i) squares[i] = moments.diagonal(i);
  const std::vector<double> tolerance(diagonal.size());
  const auto expected = std::ranges::count(
      exclude_dependent_columns(std::move(shifted), squares, tolerance, context), 0.0);
  const auto actual =
      std::ranges::count(exclude_dependent_columns(gram, diagonal, tolerance, context), 0.0);
  if (actual < expected) {
    throw std::invalid_argument(
        "X is too far from the origin: its terms agree to 14 digits. With intercept=False, or "
        "with a ridge on a polynomial, the model depends on the origin. Subtract an origin from X, "
        "or fit with an intercept and no ridge.");
  }
}

template <class Scalar>
NullSpace::NullSpace(const Matrix<Scalar>& gram, const Matrix<Scalar>& upper,
                     const ColumnTransform& transform, const std::vector<Index>& dropped,
                     const std::vector<double>& gram_diagonal,
                     const std::vector<double>& rounding_error_bound, const Context& context)
    : transform_(transform),
      dropped_(dropped),
      context_(context),
      vectors_(regress_columns(upper, dropped, context)) {
  for (Index d = 0; d < vectors_.cols(); ++d) {
    double bound = 0;
    double resolution = 0;
    for (Index i = 0; i < upper.rows(); ++i) {
      bound += rounding_error_bound[i] * square(vectors_(i, d).hi);
      resolution += kDoubleDoubleTolerance * gram_diagonal[i] * square(vectors_(i, d).hi);
    }
    const double residual = compute_column_residual(gram, upper, dropped[d]);
    const double error = std::min(bound, kMaxShareError * residual) + resolution;
    // Rounding gives unrelated columns tiny entries, which their units could amplify in the norm.
    for (Index i = 1; i < dropped[d]; ++i) {
      if (square(vectors_(i, d).hi) * gram_diagonal[i] <= error) vectors_(i, d) = {};
    }
  }
  if (transform.terms.degree() == 1) return;
  // Undoing the shift introduces lower terms, which may be dropped ones: eliminate those.
  vectors_ =
      solve_triangular(select_dropped(vectors_), vectors_.transposed(), true, context).transposed();
}

template NullSpace::NullSpace(const Matrix<double>&, const Matrix<double>&, const ColumnTransform&,
                              const std::vector<Index>&, const std::vector<double>&,
                              const std::vector<double>&, const Context&);
template NullSpace::NullSpace(const Matrix<DoubleDouble>&, const Matrix<DoubleDouble>&,
                              const ColumnTransform&, const std::vector<Index>&,
                              const std::vector<double>&, const std::vector<double>&,
                              const Context&);

Matrix<DoubleDouble> NullSpace::remove_shift(const Matrix<DoubleDouble>& polynomials) const {
  return transform_.translate_coefficients(polynomials, transform_.unshifted());
}

Matrix<DoubleDouble> NullSpace::select_dropped(const Matrix<DoubleDouble>& polynomials) const {
  const Matrix<DoubleDouble> all = remove_shift(polynomials);
  return Matrix<DoubleDouble>::generate(vectors_.cols(), all.cols(),
                                        [&](Index d, Index j) { return all(dropped_[d], j); });
}

Matrix<DoubleDouble> NullSpace::zero_dropped_coefficients(Matrix<DoubleDouble> solution) const {
  solution.subtract_product(vectors_, select_dropped(solution));
  return solution;
}

// Regresses theta on the null vectors, in the data's units.
Matrix<DoubleDouble> NullSpace::compute_minimum_norm_solution(Matrix<DoubleDouble> solution) const {
  const Matrix<DoubleDouble> directions = remove_shift(vectors_);
  const Index size = directions.rows();
  const Index count = directions.cols();
  std::vector<int> units(size);
  std::vector<int> exponents(count, std::numeric_limits<int>::min());
  for (Index i = 1; i < size; ++i) {
    units[i] = -transform_.design_exponent(i);
    for (Index d = 0; d < count; ++d) {
      if (directions(i, d).hi == 0) continue;
      exponents[d] = std::max(exponents[d], get_exponent(directions(i, d).hi) + units[i]);
    }
  }
  const int max_exponent = std::ranges::max(exponents);
  const auto weighted = Matrix<double>::generate(size - 1, count, [&](Index i, Index d) {
    return scale_by_power_of_two(directions(1 + i, d).hi, units[1 + i] - exponents[d]);
  });
  RowBlock row_block{size - 1, count, {}, {}};
  row_block.append(weighted.data(), Type::float64, count, count * 8, 8);
  const auto products =
      compute_moment_matrix<DoubleDouble>(
          row_block, ColumnTransform::make_identity(PolynomialTerms(count), 0), context_)
          .products;
  const auto gram = Matrix<DoubleDouble>::generate(
      count, count, [&](Index i, Index j) { return products(1 + i, 1 + j); });
  std::vector<double> pivot_tolerance(count);
  for (Index d = 0; d < count; ++d) pivot_tolerance[d] = kDoubleDoubleTolerance * gram(d, d).hi;
  const Matrix<DoubleDouble> upper = factorize_cholesky(gram, pivot_tolerance, context_);
  const auto negated_metric = Matrix<DoubleDouble>::generate(count, size, [&](Index d, Index i) {
    return i == 0 ? DoubleDouble{}
                  : -scale_by_power_of_two(directions(i, d),
                                           2 * units[i] - exponents[d] - max_exponent);
  });
  for (int pass = 0; pass < kProjectionPasses; ++pass) {
    Matrix<DoubleDouble> right_hand_side(count, solution.cols());
    right_hand_side.subtract_product(negated_metric, remove_shift(solution));
    const Matrix<DoubleDouble> steps = solve_cholesky(upper, std::move(right_hand_side), context_);
    solution.subtract_product(
        vectors_, Matrix<DoubleDouble>::generate(count, solution.cols(), [&](Index d, Index t) {
          return scale_by_power_of_two(steps(d, t), max_exponent - exponents[d]);
        }));
  }
  return solution;
}

Matrix<double> NullSpace::compute_null_vectors() const {
  const Matrix<DoubleDouble> directions = remove_shift(vectors_);
  return Matrix<double>::generate(directions.rows(), directions.cols(), [&](Index i, Index d) {
    return scale_by_power_of_two(directions(i, d).hi, transform_.design_exponent(dropped_[d]) -
                                                          transform_.design_exponent(i));
  });
}

}  // namespace gramfit::detail
