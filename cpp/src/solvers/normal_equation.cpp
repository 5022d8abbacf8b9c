#include "solvers/normal_equation.hpp"

#include <algorithm>
#include <limits>
#include <stdexcept>

#include "core/accumulation.hpp"
#include "core/cholesky.hpp"
#include "solvers/precision.hpp"
#include "solvers/rank.hpp"

namespace gramfit::detail {
namespace {

// rows * columns²; below this, double-double is as fast as float64.
constexpr Index kSmallProblemSize = Index{1} << 14;
constexpr Index kMinPilotStride = 32;
constexpr int kRefinementSteps = 4;      // each gains 3 digits or more, given the pivot tolerance
constexpr double kMaxPenalty = 0x1p900;  // double-double products overflow not far above

// Guesses from a pilot sample whether float64 is sufficient. The solve checks it on all rows.
bool predict_float64_sufficient(const RowBlock& row_block, const PolynomialTerms& terms,
                                const Model& model, const Context& context) {
  const Index width = terms.design_column_count() + row_block.target_count();
  if (is_double_double_as_fast(row_block.rows, width)) return false;
  const Index stride = row_block.rows / std::max<Index>(256, 8 * terms.design_column_count());
  if (stride < kMinPilotStride) return true;
  try {
    auto pilot = accumulate_moments<double>(row_block.subsample_rows(stride | 1), terms, context);
    return !pilot || solve(*std::move(pilot), model, context).has_value();
  } catch (const std::invalid_argument&) {
    return true;  // the full pass reports the first invalid row
  }
}

template <class Scalar>
MomentMatrix<Scalar> accumulate_nonempty(const RowBlock& row_block, const PolynomialTerms& terms,
                                         const Context& context) {
  auto moments = accumulate_moments<Scalar>(row_block, terms, context);
  if (!moments) throw std::invalid_argument(row_block.get_empty_message());
  return *std::move(moments);
}

// The shifted moments hold the digits that the unshifted ones lost.
void refine_solution(Matrix<DoubleDouble>& coefficients, const MomentMatrix<DoubleDouble>& moments,
                     const ColumnTransform& unshifted, const Matrix<DoubleDouble>& upper,
                     const std::vector<double>& penalty, const Context& context) {
  const ColumnTransform& transform = moments.transform;
  for (int pass = 0; pass < kRefinementSteps; ++pass) {
    auto gradient =
        moments.compute_residual_products(unshifted.transform_solution(coefficients, transform))
            .cross_products;
    transform.translate_monomials(gradient,
                                  [&](Index j) { return transform.compute_offset(unshifted, j); });
    for (Index i = 0; i < gradient.rows(); ++i) {
      for (Index t = 0; t < gradient.cols(); ++t) gradient(i, t) -= coefficients(i, t) * penalty[i];
    }
    const Matrix<DoubleDouble> step = solve_cholesky(upper, std::move(gradient), context);
    for (Index i = 0; i < step.rows(); ++i) {
      for (Index t = 0; t < step.cols(); ++t) coefficients(i, t) += step(i, t);
    }
  }
}

template <class Scalar>
Matrix<double> compute_finite_theta(const Matrix<Scalar>& unshifted,
                                    const ColumnTransform& transform) {
  return Matrix<double>::generate(unshifted.rows(), unshifted.cols(), [&](Index i, Index t) {
    const double value = scale_by_power_of_two(
        to_float64(unshifted(i, t)), transform.target_exponent(t) - transform.design_exponent(i));
    if (!std::isfinite(value)) {
      throw std::invalid_argument("The coefficients are too large for float64. Rescale X or y.");
    }
    return value + 0.0;  // no negative zero
  });
}

}  // namespace

std::vector<double> compute_ridge_penalty(const ColumnTransform& transform, double ridge) {
  std::vector<double> penalty(transform.design_column_count());
  for (Index i = 1; ridge != 0 && i < transform.design_column_count(); ++i) {
    const int exponent = -2 * transform.design_exponent(i) - transform.weight_exponent;
    penalty[i] = std::min(scale_by_power_of_two(ridge, exponent), kMaxPenalty);
  }
  return penalty;
}

bool is_double_double_as_fast(Index row_count, Index width) {
  return row_count <= kSmallProblemSize / width / width || (row_count <= 128 && width <= 32);
}

Solution fit_normal_equation(const RowBlock& row_block, const PolynomialTerms& terms,
                             const Model& model, const Context& context) {
  terms.check_size();
  if (predict_float64_sufficient(row_block, terms, model, context)) {
    auto solution = solve(accumulate_nonempty<double>(row_block, terms, context), model, context);
    if (solution) return *std::move(solution);
  }
  return solve_double_double(accumulate_nonempty<DoubleDouble>(row_block, terms, context), model,
                             context, &row_block);
}

Solution solve_double_double(MomentMatrix<DoubleDouble> moments, const Model& model,
                             const Context& context, const RowBlock* rows,
                             const std::optional<WitnessRows>& witness) {
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): double-double always gives a solution
  return solve(std::move(moments), model, context, rows, witness).value();
}

template <class Scalar>
std::optional<Solution> solve(MomentMatrix<Scalar> moments, const Model& model,
                              const Context& context, [[maybe_unused]] const RowBlock* rows,
                              [[maybe_unused]] const std::optional<WitnessRows>& witness) {
  const ColumnTransform& transform = moments.transform;
  const ColumnTransform unshifted_transform = transform.unshifted();
  const Index size = moments.design_column_count();
  // Solve in shifted coordinates only if the objective is translation invariant.
  const bool is_shifted = model.intercept && (model.ridge == 0 || transform.terms.degree() == 1);
  const auto unshifted_moments =
      is_shifted ? MomentMatrix<Scalar>{} : moments.apply_transform(unshifted_transform);
  const MomentMatrix<Scalar>& solved = is_shifted ? moments : unshifted_moments;

  const std::vector<double> penalty = compute_ridge_penalty(transform, model.ridge);
  auto penalized = model.ridge == 0 ? Matrix<Scalar>{} : solved.products;
  for (Index i = 0; i < penalized.rows(); ++i) penalized(i, i) += penalty[i];
  const Matrix<Scalar>& gram = model.ridge == 0 ? solved.products : penalized;
  const Matrix<double> norms = compute_error_norms(moments, solved.transform);
  std::vector<double> diagonal(size);
  for (Index i = 0; i < size; ++i) diagonal[i] = square(norms(i, 0)) + penalty[i];
  const RoundingErrorBound<Scalar> rounding_error_bound(solved);
  Matrix<Scalar> upper;
  [[maybe_unused]] bool is_revised = false;
  if constexpr (kIsDoubleDouble<Scalar>) {
    const auto get_witness = [&]() -> std::optional<WitnessRows> {
      if (rows == nullptr || !needs_witness(moments)) return witness;
      return select_witness_rows(*rows, transform.terms, context);
    };
    auto decision = decide_rank(solved, gram, diagonal, model.intercept, get_witness, context);
    upper = std::move(decision.upper);
    is_revised = decision.is_revised;
  } else {
    std::vector<double> pivot_tolerance(size);
    pivot_tolerance[0] = model.intercept ? 0.0 : std::numeric_limits<double>::infinity();
    for (Index i = 1; i < size; ++i) pivot_tolerance[i] = kFloat64Error * diagonal[i];
    upper = factorize_cholesky(gram, pivot_tolerance, context);
  }
  std::vector<Index> dropped;
  for (Index i = 1; i < size; ++i) {
    if (to_float64(upper(i, i)) != 0) continue;
    if (!kIsDoubleDouble<Scalar> && diagonal[i] != 0) return std::nullopt;
    dropped.push_back(i);
  }

  const auto cross = [&](Index i, Index t) { return solved.cross(i, t); };
  auto coefficients =
      solve_cholesky(upper, Matrix<Scalar>::generate(size, moments.target_count(), cross), context);
  if constexpr (kIsDoubleDouble<Scalar>) {
    if (!is_shifted && !dropped.empty()) {
      check_unshifted_rank(moments, gram, diagonal, context);
    }
    if (!is_shifted)
      refine_solution(coefficients, moments, unshifted_transform, upper, penalty, context);
  }
  Solution solution;
  if (!dropped.empty()) {
    const NullSpace null(gram, upper, solved.transform, dropped, diagonal,
                         rounding_error_bound.diagonal(), context);
    const auto basic = Matrix<DoubleDouble>::convert(coefficients);
    coefficients = Matrix<Scalar>::convert(model.share ? null.compute_minimum_norm_solution(basic)
                                                       : null.zero_dropped_coefficients(basic));
    if (model.share) check_cancellation(solved, basic, coefficients);
    solution.null_vectors = null.compute_null_vectors();
  }

  Matrix<Scalar> unshifted = solved.transform.transform_solution(coefficients, unshifted_transform);
  for (const Index i : dropped) {
    solution.redundant.push_back(i - 1);
    if (!model.share) std::fill_n(&unshifted(i, 0), moments.target_count(), Scalar{});
  }
  const Matrix<Scalar> transformed_coefficients =
      solved.transform.transform_solution(coefficients, transform);
  std::vector<double> residual =
      moments.compute_residual_products(transformed_coefficients).squares;
  if constexpr (kIsDoubleDouble<Scalar>) {
    if (is_revised) clear_unused_epsilons(moments, solution.null_vectors);
    if (rows != nullptr && has_residual_cancellation(moments, transformed_coefficients, residual)) {
      residual =
          compute_double_double_residuals(*rows, transform, transformed_coefficients, context);
    }
  } else {
    if (!is_float64_sufficient(moments, solved, upper, coefficients, residual,
                               rounding_error_bound.diagonal(), context)) {
      return std::nullopt;
    }
  }

  solution.theta = compute_finite_theta(unshifted, transform);
  solution.transform = transform;
  solution.transformed_coefficients = Matrix<double>::convert(transformed_coefficients);
  for (Index t = 0; t < moments.target_count(); ++t) {
    double penalties = 0;
    for (Index i = 1; i < size; ++i) {
      penalties += penalty[i] * to_float64(unshifted(i, t)) * to_float64(unshifted(i, t));
    }
    solution.metrics.push_back(
        FitMetrics::from_sums(transform, t, moments.weight(), residual[t],
                              moments.compute_total_squares(t, model.intercept), penalties));
  }
  solution.rows = moments.rows;
  solution.factorization = Factorization<Scalar>{std::move(moments), std::move(upper), is_shifted};
  return solution;
}

template std::optional<Solution> solve(MomentMatrix<double>, const Model&, const Context&,
                                       const RowBlock*, const std::optional<WitnessRows>&);
template std::optional<Solution> solve(MomentMatrix<DoubleDouble>, const Model&, const Context&,
                                       const RowBlock*, const std::optional<WitnessRows>&);

}  // namespace gramfit::detail
