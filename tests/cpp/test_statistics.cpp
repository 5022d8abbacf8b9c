// tests/parity/test_cpp_reference_cases.py checks the reference file against rational arithmetic
// and against the Python package.

#include <fstream>
#include <gramfit/gramfit.hpp>

#include "check.hpp"

namespace {

using check::is_near;
using gramfit::MatrixView;
using Values = std::vector<double>;

Values read_values(std::istream& file, int count) {
  Values values(count);
  for (double& value : values) file >> value;
  return values;
}

bool matches_covariance(const gramfit::Fit& fit, const Values& expected, int size) {
  const Values errors = fit.standard_errors();
  const Values covariance = fit.covariance();
  bool matches = std::ssize(errors) == size && covariance.size() == expected.size();
  for (int i = 0; matches && i < size; ++i) {
    matches = is_near(errors[i], std::sqrt(expected[i * size + i]), 1e-9);
    for (int j = 0; matches && j < size; ++j) {
      const double error = std::abs(covariance[i * size + j] - expected[i * size + j]);
      matches = error <= 1e-9 * errors[i] * errors[j];
    }
  }
  return matches;
}

}  // namespace

TEST(r2_and_covariance_match_exact_arithmetic) {
  std::ifstream file(GRAMFIT_TEST_DATA "/inference-reference.txt");
  std::string name;
  int rows = 0;
  int cols = 0;
  int size = 0;
  int case_count = 0;
  gramfit::Options options;
  for (; file >> name >> rows >> cols >> options.intercept >> options.degree >> size;
       ++case_count) {
    const Values x = read_values(file, rows * cols);
    const Values y = read_values(file, rows);
    const Values weights = read_values(file, rows);
    const double r2 = read_values(file, 1)[0];
    const Values covariance = read_values(file, size * size);
    const auto X = MatrixView<double>::row_major(x.data(), rows, cols);
    options.weights = weights;
    const auto moments = gramfit::Moments::of(X, y, options);
    for (const auto& fit :
         {gramfit::fit(X, y, options), moments.solve({.intercept = options.intercept})}) {
      check::require(is_near(fit.r2, r2, 1e-10), "r2 of " + name, __LINE__);
      check::require(matches_covariance(fit, covariance, size), "covariance of " + name, __LINE__);
    }
  }
  CHECK(case_count == 10);
}

// 20,000 rows take the float64 path, whose moments cannot decide whether a constant is spanned.
TEST(r2_is_centered_when_one_hot_columns_span_a_constant) {
  constexpr int kRows = 20'000;
  Values x;
  Values y;
  for (int k = 0; k < kRows; ++k) {
    x.insert(x.end(), {k % 7 - 3.0, k % 2 * 1.0, 1.0 - k % 2});
    y.push_back(10 + k % 7 + k % 2 + k % 11);
  }
  const auto X = MatrixView<double>::row_major(x.data(), kRows, 3);
  const auto first_two = MatrixView<double>::strided(x.data(), kRows, 2, 3, 1);
  const double r2 = gramfit::fit(first_two, y).r2;
  CHECK(r2 < 0.5 && is_near(gramfit::fit(X, y, {.intercept = false}).r2, r2, 1e-10));
  CHECK(is_near(gramfit::fit(X, y, {.intercept = false, .ridge = 1e-6}).r2, r2, 1e-8));
  CHECK(is_near(gramfit::fit_descent(X, y, {}, {.intercept = false}).r2, r2, 1e-8));
  CHECK(gramfit::fit(first_two, y, {.intercept = false}).r2 > 0.4);
}

TEST(r2_of_a_constant_target_is_one) {
  const Values x{1, 2, 3, 4, 7};
  const Values y(5, 0.1);
  const Values weights{0.3, 1, 2, 0.7, 5};
  CHECK(gramfit::fit(x, y, {.weights = weights}).r2 == 1);
  CHECK(gramfit::fit_descent(x, y, {}, {.weights = weights}).r2 == 1);
}

TEST(covariance_is_nan_only_for_unidentified_coefficients) {
  const Values x{1, 2, 0, 2, 4, 1, 3, 6, 0, 4, 8, 2, 5, 10, 1, 6, 12, 5};
  const Values y{13, 14, 20, 21, 25, 30};
  const auto X = MatrixView<double>::row_major(x.data(), 6, 3);
  const Values covariance = gramfit::fit(X, y).covariance();
  const Values expected =
      gramfit::fit(MatrixView<double>::strided(x.data(), 6, 2, 3, 2), y).covariance();
  for (int i = 0; i < 4; ++i) {
    CHECK(std::isnan(covariance[4 + i]) && std::isnan(covariance[4 * i + 2]));
  }
  CHECK(is_near(covariance[0], expected[0]) && is_near(covariance[3], expected[2]));
  CHECK_THROWS(gramfit::fit(X, y, {.ridge = 1}).covariance(), "ridge");
}
