// The statistics that a Fit computes from its Cholesky factor.

#include <algorithm>
#include <gramfit/fit.hpp>
#include <limits>
#include <stdexcept>

#include "api/result.hpp"
#include "core/cholesky.hpp"
#include "core/passes.hpp"
#include "solvers/precision.hpp"

namespace gramfit {
namespace detail {
namespace {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
constexpr int kPowerSteps = 40;

// Marks each coefficient that has a component above rounding error in some null vector.
template <class Scalar>
std::vector<bool> find_unidentified(const Solution& solution, const MomentMatrix<Scalar>& moments,
                                    bool share) {
  const ColumnTransform& transform = moments.transform;
  const Index size = moments.design_column_count();
  std::vector<bool> is_unidentified(size);
  for (const Index term : solution.redundant) is_unidentified[1 + term] = true;
  if (!share) return is_unidentified;
  const Matrix<double> norms = compute_error_norms(moments, transform.unshifted());
  const double tolerance = 4 * std::max(std::ranges::max(moments.storage_epsilon), 1e-15);
  for (Index d = 0; d < solution.null_vectors.cols(); ++d) {
    const auto get_contribution = [&](Index i) {
      return scale_by_power_of_two(std::abs(solution.null_vectors(i, d)),
                                   transform.design_exponent(i)) *
             norms(i, 0);
    };
    double largest = 0;
    for (Index i = 0; i < size; ++i) largest = std::max(largest, get_contribution(i));
    for (Index i = 0; i < size; ++i)
      is_unidentified[i] = is_unidentified[i] || get_contribution(i) > tolerance * largest;
  }
  return is_unidentified;
}

// Returns R with R Rᵀ = (XᵀWX)⁻¹ in the data's units, with one row per reported coefficient. The
// rows of unidentified coefficients are NaN.
template <class Scalar>
Matrix<double> compute_inverse_factor(const FitState& state,
                                      const Factorization<Scalar>& factorization) {
  const ColumnTransform& transform = factorization.moments.transform;
  const Index size = factorization.upper.rows();
  Matrix<Scalar> inverse(size, size);
  for (Index i = 0; i < size; ++i) inverse(i, i) = convert_precision<Scalar>(1.0);
  inverse = solve_triangular(factorization.upper, std::move(inverse), false, {state.threads, {}});
  if (factorization.is_shifted) {
    inverse = transform.translate_coefficients(std::move(inverse), transform.unshifted());
  }
  const std::vector<bool> is_unidentified =
      find_unidentified(state.solution, factorization.moments, state.model.share);
  const Index first = state.model.intercept ? 0 : 1;
  Matrix<double> factor(size - first, size);
  for (Index i = first; i < size; ++i) {
    const int exponent = -transform.design_exponent(i) - transform.weight_exponent / 2;
    for (Index j = 0; j < size; ++j) {
      factor(i - first, j) =
          is_unidentified[i] ? kNaN : scale_by_power_of_two(to_float64(inverse(i, j)), exponent);
    }
  }
  return factor;
}

// Returns R with R Rᵀ = the classical covariance matrix.
Matrix<double> compute_covariance_factor(const FitState& state, double residual_sd) {
  const auto& factorization = state.solution.factorization;
  if (state.model.ridge != 0 || factorization.index() == 0) {
    throw std::invalid_argument(
        "Classical standard errors require ridge = 0, and the normal equation or a converged "
        "descent.");
  }
  Matrix<double> factor = factorization.index() == 1
                              ? compute_inverse_factor(state, std::get<1>(factorization))
                              : compute_inverse_factor(state, std::get<2>(factorization));
  for (double& value : std::span(factor.data(), factor.rows() * factor.cols()))
    value *= residual_sd;
  return factor;
}

// Power iteration: a lower bound on the largest eigenvalue of the positive definite `apply`.
template <class Apply>
double estimate_max_eigenvalue(Index size, Apply apply) {
  auto x = Matrix<double>::generate(
      size, 1, [](Index i, Index) { return std::sin(static_cast<double>(i + 1)); });
  double norm = 0;
  for (int step = 0; step < kPowerSteps; ++step) {
    x = apply(x);
    norm = 0;
    for (Index i = 0; i < size; ++i) norm = std::hypot(norm, x(i, 0));
    for (Index i = 0; i < size; ++i) x(i, 0) /= norm;
  }
  return norm;
}

template <class Scalar>
double estimate_condition_number(const Matrix<Scalar>& factor) {
  std::vector<Index> independent;
  for (Index i = 1; i < factor.rows(); ++i) {
    if (to_float64(factor(i, i)) != 0) independent.push_back(i);
  }
  const auto size = static_cast<Index>(independent.size());
  if (size == 0) return 1.0;
  std::vector<double> norms(size);
  for (Index j = 0; j < size; ++j) {
    for (const Index i : independent)
      norms[j] = std::hypot(norms[j], to_float64(factor(i, independent[j])));
  }
  const auto upper = Matrix<double>::generate(size, size, [&](Index i, Index j) {
    return to_float64(factor(independent[i], independent[j])) / norms[j];
  });
  const Matrix<double> lower = upper.transposed();
  const double largest = estimate_max_eigenvalue(size, [&](const Matrix<double>& x) {
    Matrix<double> upper_product(size, 1);
    Matrix<double> gram_product(size, 1);
    upper_product.subtract_product(upper, x);
    gram_product.subtract_product(lower, upper_product);
    return gram_product;
  });
  const double inverse = estimate_max_eigenvalue(
      size, [&](const Matrix<double>& x) { return solve_cholesky(upper, x, {}); });
  return std::sqrt(largest * inverse);
}

}  // namespace
}  // namespace detail

std::vector<double> Fit::standard_errors() const {
  const auto factor = detail::compute_covariance_factor(get_state(), residual_sd);
  std::vector<double> errors(factor.rows());
  for (detail::Index i = 0; i < factor.rows(); ++i) {
    for (detail::Index j = 0; j < factor.cols(); ++j)
      errors[i] = std::hypot(errors[i], factor(i, j));
  }
  return errors;
}

std::vector<double> Fit::covariance() const {
  using namespace detail;
  const Matrix<double> factor = compute_covariance_factor(get_state(), residual_sd);
  // R Rᵀ is the Gram matrix of Rᵀ, so the moments kernel computes it.
  const Index size = factor.rows();
  constexpr Index kItemSize = sizeof(double);
  RowBlock transposed{factor.cols(), size, {}, {}};
  transposed.append(factor.data(), Type::float64, size, kItemSize, factor.cols() * kItemSize);
  const auto moments = compute_moment_matrix<double>(
      transposed, ColumnTransform::make_identity(PolynomialTerms(size), 0),
      {get_state().threads, {}});
  std::vector<double> matrix(size * size);
  for (Index i = 0; i < size; ++i)
    std::copy_n(&moments.products(1 + i, 1), size, &matrix[i * size]);
  return matrix;
}

double Fit::condition() const {
  const auto& factorization = get_state().solution.factorization;
  if (factorization.index() == 0) return detail::kNaN;
  return factorization.index() == 1
             ? detail::estimate_condition_number(std::get<1>(factorization).upper)
             : detail::estimate_condition_number(std::get<2>(factorization).upper);
}

}  // namespace gramfit
