#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>

#include "solvers/descent_coordinates.hpp"

namespace gramfit::detail {
namespace {

constexpr Index kLanczosSteps = 48;  // enough for the margin of kMinCurvatureRatio
constexpr double kBreakdownTolerance = 1e-10;
// Limits the rate to 1.9 / maximum, so that the error along the top eigenvector decays quickly.
constexpr double kMinCurvatureRatio = 1.0 / 19;
constexpr int kBisections = 70;

struct Tridiagonal {
  std::vector<double> diagonal;
  std::vector<double> subdiagonal;

  // The number of negative pivots of (this - bound), by Sylvester's law of inertia.
  [[nodiscard]] Index count_eigenvalues_below(double bound) const {
    Index count = 0;
    double pivot = 1;
    for (std::size_t k = 0; k < diagonal.size(); ++k) {
      pivot = diagonal[k] - bound - (k > 0 ? square(subdiagonal[k - 1]) / pivot : 0.0);
      count += pivot < 0 ? 1 : 0;
    }
    return count;
  }

  // Bisects for eigenvalue `position`, in ascending order. All lie between 0 and the trace.
  [[nodiscard]] double compute_eigenvalue(Index position) const {
    double low = 0;
    double high = 2 * std::accumulate(diagonal.begin(), diagonal.end(), 0.0);
    for (int step = 0; step < kBisections; ++step) {
      const double middle = (low + high) / 2;
      (count_eigenvalues_below(middle) > position ? high : low) = middle;
    }
    return low;
  }
};

double dot(const std::vector<double>& a, const double* b) {
  return std::inner_product(a.begin(), a.end(), b, 0.0);
}

}  // namespace

void multiply_symmetric(const Matrix<double>& matrix, const double* vector, double* out) {
  // Accumulates scaled rows, which vectorizes without reassociation, unlike dot products.
  const Index size = matrix.rows();
  std::fill_n(out, size, 0.0);
  Index i = 0;
  for (; i + 4 <= size; i += 4) {
    const double* row = &matrix(i, 0);
    const double a = vector[i];
    const double b = vector[i + 1];
    const double c = vector[i + 2];
    const double d = vector[i + 3];
    for (Index j = 0; j < size; ++j) {
      out[j] += (a * row[j] + b * row[size + j]) + (c * row[2 * size + j] + d * row[3 * size + j]);
    }
  }
  for (; i < size; ++i) {
    const double factor = vector[i];
    for (Index j = 0; j < size; ++j) out[j] += factor * matrix(i, j);
  }
}

// Lanczos iteration with full reorthogonalization, from a fixed start vector.
Curvature Curvature::from_hessian(const Matrix<double>& hessian) {
  const Index size = hessian.rows();
  std::vector<double> vector(size);
  double max_diagonal = 0;
  Index positive_count = 0;
  for (Index i = 0; i < size; ++i) {
    if (hessian(i, i) <= 0) continue;
    vector[i] = 0.5 + std::fmod(static_cast<double>(i + 1) * (std::numbers::phi - 1), 1.0);
    max_diagonal = std::max(max_diagonal, hessian(i, i));
    ++positive_count;
  }
  if (positive_count == 0) return {};

  Matrix<double> vectors(std::min(kLanczosSteps, positive_count), size);
  Tridiagonal tridiagonal;
  double length = std::sqrt(dot(vector, vector.data()));
  for (Index k = 0; k < vectors.rows() && length > kBreakdownTolerance; ++k) {
    for (Index i = 0; i < size; ++i) vectors(k, i) = vector[i] / length;
    multiply_symmetric(hessian, &vectors(k, 0), vector.data());
    for (double& value : vector) value /= max_diagonal;
    tridiagonal.diagonal.push_back(dot(vector, &vectors(k, 0)));
    for (int pass = 0; pass < 2; ++pass) {
      for (Index earlier = 0; earlier <= k; ++earlier) {
        const double projection = dot(vector, &vectors(earlier, 0));
        for (Index i = 0; i < size; ++i) vector[i] -= projection * vectors(earlier, i);
      }
    }
    length = std::sqrt(dot(vector, vector.data()));
    tridiagonal.subdiagonal.push_back(length);
  }
  return {tridiagonal.compute_eigenvalue(0) * max_diagonal,
          tridiagonal.compute_eigenvalue(std::ssize(tridiagonal.diagonal) - 1) * max_diagonal};
}

double Curvature::get_stable_rate() const {
  return maximum > 0 ? 2 / maximum : std::numeric_limits<double>::infinity();
}

double Curvature::get_optimal_rate() const {
  return maximum > 0 ? 2 / (maximum + std::max(minimum, kMinCurvatureRatio * maximum)) : 1.0;
}

}  // namespace gramfit::detail
