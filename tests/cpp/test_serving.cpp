#include <array>
#include <gramfit/gramfit.hpp>
#include <limits>
#include <random>

#include "check.hpp"

#if defined(__has_feature)
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define GRAMFIT_SANITIZED
#endif
#endif

namespace {

using check::is_near;
using gramfit::MatrixView;
using gramfit::Moments;
using Values = std::vector<double>;

thread_local int allocation_count = 0;

Values make_values(int count, double offset, double scale) {
  std::mt19937 generator(count);
  Values values(count);
  for (double& value : values) value = offset + scale * static_cast<double>(generator() % 1024);
  return values;
}

}  // namespace

// The sanitizers define these operators themselves.
#ifndef GRAMFIT_SANITIZED
[[gnu::noinline]] void* operator new(std::size_t size) {
  ++allocation_count;
  if (void* data = std::malloc(size)) return data;
  throw std::bad_alloc();
}

[[gnu::noinline]] void operator delete(void* data) noexcept { std::free(data); }
[[gnu::noinline]] void operator delete(void* data, std::size_t /*size*/) noexcept {
  std::free(data);
}

TEST(the_allocation_counter_sees_the_library) {
  const Values x{1, 2, 3};
  const auto fit = gramfit::fit(x, x);
  allocation_count = 0;
  CHECK(fit.predict(x).size() == 3 && allocation_count > 1);
}
#endif

TEST(predictions_into_a_buffer_match_the_kernels_without_allocating) {
  constexpr int kRows = 200;
  for (const auto& [cols, degree] : {std::pair{1, 3}, {3, 2}, {4, 1}, {33, 1}}) {
    for (const auto& [offset, scale] : {std::pair{0.0, 1.0}, {1.75e9, 1.0}, {0.0, 1e-30}}) {
      const Values x = make_values(kRows * cols, offset, scale);
      const Values y = make_values(2 * kRows, 1e23, 1e20);
      const auto Y = MatrixView<double>::row_major(y.data(), kRows, 2);
      for (const auto X : {MatrixView<double>::row_major(x.data(), kRows, cols),
                           MatrixView<double>::column_major(x.data(), kRows, cols)}) {
        const auto fit = gramfit::fit_targets(X, Y, {.degree = degree})[1];
        const Values expected = fit.predict(X);
        Values first_row(cols);
        for (int j = 0; j < cols; ++j) first_row[j] = x[j * X.column_stride];
        Values out(kRows);
        allocation_count = 0;
        fit.predict(X, out);
        const double first = fit.predict_row(first_row);
        const int allocations = allocation_count;
        CHECK(allocations == 0 && first == out[0]);
        for (int i = 0; i < kRows; ++i) CHECK(is_near(out[i], expected[i]));
      }
    }
  }
}

TEST(prediction_accepts_floats_and_rejects_invalid_input) {
  const Values x{1, 2, 3};
  const auto fit = gramfit::fit(x, Values{5, 8, 11});
  Values out(2);
  fit.predict(std::array{4.0F, 5.0F}, out);
  CHECK(is_near(out[1], 17) && is_near(fit.predict_row(std::array{4.0F}), 14));
  CHECK_THROWS(fit.predict(x, out), "X has 3 rows, but out has 2");
  CHECK_THROWS(fit.predict(Values{1, std::nan("")}, out), "X has NaN in row 1, column 0");
  CHECK_THROWS(fit.predict(MatrixView<double>::row_major(nullptr, 2, 1), out), "null");
  CHECK_THROWS(fit.predict_row(x), "X has 3 columns");
  CHECK_THROWS(fit.predict_row(Values{std::numeric_limits<double>::max()}), "overflows");
  CHECK_THROWS(gramfit::Fit().predict_row(x), "empty");
}

TEST(moments_round_trip_through_bytes) {
  const Values x = make_values(80, 1.75e9, 1);
  const Values y = make_values(80, 0, 1e-100);
  const Values weights = make_values(40, 0, 1e50);
  const auto Y = MatrixView<double>::column_major(y.data(), 40, 2);
  const auto moments = Moments::of(MatrixView<double>::row_major(x.data(), 40, 2), Y,
                                   {.weights = weights, .degree = 2, .interactions = false});
  const auto loaded = Moments::from_bytes(moments.to_bytes());
  CHECK(loaded.to_bytes() == moments.to_bytes());
  const auto expected = (moments + moments).solve_targets()[1];
  const auto fit = (loaded + moments).solve_targets()[1];
  CHECK(fit.coef == expected.coef && fit.rows == expected.rows && fit.r2 == expected.r2);
  CHECK(fit.covariance() == expected.covariance() && fit.names() == expected.names());

  CHECK((Moments::from_bytes(Moments().to_bytes()) + moments).rows() == moments.rows());
  const auto no_rows = Moments::from_bytes(Moments::of(Values{}, Values{}).to_bytes());
  CHECK_THROWS(no_rows + moments, "cannot be added");
}

// The column varies by 64 units in the last place, in one row of 100,000.
TEST(loaded_moments_make_the_rank_decision_of_fit) {
  std::vector<float> x(100'000, 1.0F);
  Values y(x.size(), 2.0);
  x[77] += 0x1p-17F;
  y[77] += 1;
  const auto fit = Moments::from_bytes(Moments::of(x, y).to_bytes()).solve();
  CHECK(gramfit::fit(x, y).rank == 1 && fit.rank == 1 && is_near(fit.coef[0], 0x1p17, 1e-9));
}

TEST(corrupt_bytes_throw) {
  auto bytes = Moments::of(std::array{1.0F, 2.0F, 3.0F}, Values{2, 4, 7}).to_bytes();
  for (std::size_t index = 0; index < bytes.size(); ++index) {
    CHECK_THROWS(Moments::from_bytes(std::span(bytes).first(index)), "bytes");
    bytes[index] ^= std::byte{16};
    CHECK_THROWS(Moments::from_bytes(bytes), index / 8 == 1 ? "format version" : "valid Moments");
    bytes[index] ^= std::byte{16};
  }
  bytes.push_back(std::byte{0});
  CHECK_THROWS(Moments::from_bytes(bytes), "valid Moments");
}
