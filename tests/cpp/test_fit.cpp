#include <array>
#include <gramfit/gramfit.hpp>
#include <limits>
#include <random>
#include <thread>

#include "check.hpp"

namespace {

using check::is_near;
using gramfit::MatrixView;
using Values = std::vector<double>;

template <class Entry>
Values make_column(int rows, Entry entry) {
  Values values(rows);
  for (int k = 0; k < rows; ++k) values[k] = entry(k);
  return values;
}

double get_first_value(int k) { return k % 5; }
double get_second_value(int k) { return k * k % 7; }

// Concatenates columns of equal length.
struct ColumnMajorMatrix {
  Values values;
  std::size_t rows = 0;

  ColumnMajorMatrix(std::initializer_list<Values> columns) {
    for (const Values& part : columns) {
      rows = part.size();
      values.insert(values.end(), part.begin(), part.end());
    }
  }

  [[nodiscard]] MatrixView<double> view() const {
    return MatrixView<double>::column_major(values.data(), rows, values.size() / rows);
  }
};

// Small integers, so that y = 1 + Σ (j + 1) x_j is exact in float and in double. Rows come in equal
// pairs with opposite residuals, so that the solution is the same for any `noise`.
template <class T>
struct RandomProblem {
  int rows;
  int cols;
  std::vector<T> x;
  Values y;

  RandomProblem(int pairs, int columns, double noise) : rows(2 * pairs), cols(columns) {
    std::mt19937 generator(pairs + columns);
    for (int pair = 0; pair < pairs; ++pair) {
      std::vector<T> row(cols);
      double exact_y = 1;
      for (int j = 0; j < cols; ++j) {
        row[j] = static_cast<T>(generator() % 64);
        exact_y += (j + 1) * static_cast<double>(row[j]);
      }
      for (const double residual : {noise, -noise}) {
        x.insert(x.end(), row.begin(), row.end());
        y.push_back(exact_y + residual);
      }
    }
  }

  [[nodiscard]] MatrixView<T> view() const {
    return MatrixView<T>::row_major(x.data(), rows, cols);
  }

  [[nodiscard]] bool is_solved_by(const gramfit::Fit& fit) const {
    bool is_correct = std::abs(fit.intercept - 1) < 1e-6;
    for (int j = 0; j < cols; ++j) is_correct = is_correct && is_near(fit.coef[j], j + 1, 1e-9);
    return is_correct;
  }
};

constexpr std::array kTextbookX{1.0, 2.0, 3.0, 4.0, 5.0, 6.0};
constexpr std::array kTextbookY{13.0, 14.0, 20.0, 21.0, 25.0, 30.0};

}  // namespace

TEST(textbook_line) {
  const auto fit = gramfit::fit(kTextbookX, kTextbookY);
  CHECK(is_near(fit.intercept, 8.6) && is_near(fit.coef[0], 3.4) && is_near(fit.cost, 0.6));
  CHECK(fit.rows == 6 && fit.rank == 1 && is_near(fit.condition(), 1));
  CHECK(is_near(fit.r2, 1 - 7.2 / 209.5) && is_near(fit.residual_sd, std::sqrt(1.8)));
  CHECK(is_near(fit.standard_errors()[0], 1.2489995997, 1e-10));
  CHECK(is_near(fit.standard_errors()[1], 0.3207134903, 1e-9));
  CHECK(is_near(fit.predict(Values{10})[0], 42.6));
}

TEST(ridge_and_no_intercept) {
  const auto ridge = gramfit::fit(kTextbookX, kTextbookY, {.ridge = 2.5});
  CHECK(is_near(ridge.coef[0], 59.5 / 20) && is_near(ridge.intercept, 20.5 - 3.5 * 59.5 / 20));
  CHECK_THROWS(ridge.standard_errors(), "ridge");
  const auto origin = gramfit::fit(kTextbookX, kTextbookY, {.intercept = false});
  CHECK(origin.intercept == 0 && is_near(origin.coef[0], 490.0 / 91));
  CHECK(origin.standard_errors().size() == 1);
}

TEST(cost_and_gradient) {
  const auto at_zero = gramfit::cost_and_gradient(kTextbookX, kTextbookY, Values{0, 0});
  CHECK(is_near(at_zero.cost, 2731.0 / 12));
  CHECK(is_near(at_zero.gradient[0], -20.5) && is_near(at_zero.gradient[1], -490.0 / 6));
  CHECK(is_near(gramfit::cost(kTextbookX, kTextbookY, Values{8.6, 3.4}), 0.6));
  const auto gradient = gramfit::gradient(kTextbookX, kTextbookY, Values{8.6, 3.4}, {.ridge = 6});
  CHECK(is_near(gradient[0], 0) && is_near(gradient[1], 3.4));
  CHECK_THROWS(gramfit::cost(kTextbookX, kTextbookY, Values{1}), "theta has 1 values");
}

TEST(shapes_around_tile_and_block_boundaries) {
  for (const int cols : {1, 2, 3, 5, 7, 8, 9, 17, 26, 49, 95}) {
    for (const int pairs : {cols + 9, 127, 129 + cols}) {
      const RandomProblem<double> data(pairs, cols, 100);
      const auto fit = gramfit::fit(data.view(), data.y);
      CHECK(data.is_solved_by(fit) && is_near(fit.cost, 5000, 1e-8));
      CHECK(is_near(fit.predict(data.view()).back(), data.y.back() + 100, 1e-9));
      Values theta = make_column(cols + 1, [](int j) { return std::max(j, 1); });
      CHECK(is_near(gramfit::cost_and_gradient(data.view(), data.y, theta).cost, 5000));
      const RandomProblem<float> exact(pairs, cols, 0);
      CHECK(exact.is_solved_by(gramfit::fit(exact.view(), exact.y)));
    }
  }
}

TEST(reversed_rows) {
  const RandomProblem<double> data(50, 3, 10);
  const auto X = MatrixView<double>::strided(&data.x[data.x.size() - 3], 100, 3, -3, 1);
  const auto y = MatrixView<double>::strided(&data.y.back(), 100, 1, -1, 0);
  CHECK(data.is_solved_by(gramfit::fit(X, y)));
}

TEST(results_are_bitwise_equal_across_thread_counts_and_concurrent_callers) {
  for (const auto& data :
       {RandomProblem<double>(12'000, 9, 100), RandomProblem<double>(300, 170, 1000)}) {
    const auto single_threaded = gramfit::fit(data.view(), data.y, {.threads = 1});
    CHECK(data.is_solved_by(single_threaded));
    std::vector<gramfit::Fit> fits(3);
    std::vector<std::thread> callers;
    callers.reserve(fits.size());
    for (int i = 0; i < 3; ++i) {
      callers.emplace_back(
          [&, i] { fits[i] = gramfit::fit(data.view(), data.y, {.threads = 2 + i}); });
    }
    for (std::thread& caller : callers) caller.join();
    for (const auto& fit : fits)
      CHECK(fit.coef == single_threaded.coef && fit.cost == single_threaded.cost);
  }
}

TEST(mixed_units_offsets_and_near_collinearity) {
  const ColumnMajorMatrix units{make_column(12, [](int k) { return get_first_value(k) * 0x1p20; }),
                                make_column(12, [](int k) { return get_second_value(k) / 1024; })};
  auto fit = gramfit::fit(units.view(), make_column(12, [](int k) {
                            return 3 + 2 * get_first_value(k) + 5 * get_second_value(k);
                          }));
  CHECK(is_near(fit.intercept, 3) && is_near(fit.coef[0], 0x1p-19) && is_near(fit.coef[1], 5120));

  fit = gramfit::fit(make_column(12, [](int k) { return 1.75e9 + k; }),
                     make_column(12, [](int k) { return 20 + k / 4.0; }));
  CHECK(is_near(fit.intercept, -437'499'980) && is_near(fit.coef[0], 0.25));

  const auto perturbed = [](int k) { return get_first_value(k) + get_second_value(k) * 0x1p-24; };
  const ColumnMajorMatrix collinear{make_column(12, get_first_value), make_column(12, perturbed)};
  fit = gramfit::fit(collinear.view(), make_column(12, [&](int k) {
                       return 1 + 3 * get_first_value(k) - 2 * perturbed(k);
                     }));
  CHECK(fit.rank == 2 && is_near(fit.coef[0], 3) && is_near(fit.coef[1], -2) &&
        fit.condition() > 1e7);

  for (const double scale : {1e-170, 1e170}) {
    fit = gramfit::fit(make_column(6, [&](int k) { return (k + 1) * scale; }), kTextbookY);
    CHECK(is_near(fit.coef[0], 3.4 / scale) &&
          is_near(fit.standard_errors()[1], 0.3207134903 / scale, 1e-9));
  }
}

TEST(polynomials) {
  auto fit = gramfit::fit(make_column(12, [](int k) { return 1980 + k; }),
                          make_column(12, [](int k) { return std::pow(k - 5, 3); }), {.degree = 3});
  CHECK(is_near(fit.intercept, -7'821'346'625) && is_near(fit.coef[0], 11'820'675));
  CHECK(is_near(fit.coef[1], -5955) && is_near(fit.coef[2], 1) &&
        is_near(fit.predict(Values{1987})[0], 8));

  const ColumnMajorMatrix two{make_column(35, get_first_value), make_column(35, get_second_value)};
  fit = gramfit::fit(
      two.view(), make_column(35, [](int k) { return get_first_value(k) * get_second_value(k); }),
      {.degree = 2});
  CHECK(fit.names() == std::vector<std::string>{"x0", "x1", "x0^2", "x0*x1", "x1^2"});
  CHECK(is_near(fit.coef[3], 1) && is_near(fit.coef[2], 0));
  fit = gramfit::fit(two.view(), make_column(35, get_first_value),
                     {.degree = 2, .interactions = false});
  CHECK(fit.names() == std::vector<std::string>{"x0", "x1", "x0^2", "x1^2"});
}

TEST(redundant_columns) {
  const ColumnMajorMatrix X{make_column(12, [](int k) { return 1.7 * k; }),
                            make_column(12, [](int k) { return 1.7 * k + 273.15; }),
                            make_column(12, get_second_value)};
  const Values y = make_column(12, [](int k) { return 4 + 2 * (1.7 * k) + get_second_value(k); });
  auto fit = gramfit::fit(X.view(), y);
  CHECK(fit.rank == 2 && fit.redundant == std::vector<std::int64_t>{1});
  CHECK(is_near(fit.intercept, -269.15) && is_near(fit.coef[0], 1) && is_near(fit.coef[1], 1));
  const Values errors = fit.standard_errors();
  CHECK(std::isnan(errors[0]) && std::isnan(errors[1]) && std::isnan(errors[2]) && errors[3] >= 0);
  fit = gramfit::fit(X.view(), y, {.redundant = gramfit::Redundant::drop});
  CHECK(is_near(fit.intercept, 4) && is_near(fit.coef[0], 2) && fit.coef[1] == 0);
  CHECK_THROWS(gramfit::fit(X.view(), y, {.redundant = gramfit::Redundant::raise}),
               "'x1' is redundant");
}

TEST(rows_of_weight_zero_are_ignored) {
  const Values x{1, 2, 3, std::nan(""), 4, 5, 6};
  const Values y{13, 14, 20, 1e300, 21, 25, 30};
  const Values weights{3, 3, 3, 0, 3, 3, 3};
  const auto fit = gramfit::fit(x, y, {.weights = weights});
  CHECK(fit.rows == 6 && is_near(fit.coef[0], 3.4) && is_near(fit.cost, 0.6));
  CHECK(is_near(fit.standard_errors()[1], 0.3207134903, 1e-9));
}

TEST(several_targets) {
  const ColumnMajorMatrix Y{make_column(6, [](int k) { return kTextbookY[k]; }),
                            make_column(6, [](int k) { return -k; })};
  const auto fits = gramfit::fit_targets(kTextbookX, Y.view());
  CHECK(fits.size() == 2 && is_near(fits[0].coef[0], 3.4) && is_near(fits[1].coef[0], -1));
  CHECK(is_near(fits[1].predict(Values{11})[0], -10));
  CHECK_THROWS(gramfit::fit(kTextbookX, Y.view()), "one target");
}

TEST(moments_add_across_offsets_and_scales) {
  const Values x = make_column(40, [](int k) { return k < 20 ? k * 1e-3 : 1e6 + k * 1e3; });
  const Values y = make_column(40, [&](int k) { return get_second_value(k) + 1e-6 * x[k]; });
  gramfit::Moments total;
  for (const auto& [first, count] : {std::pair{20, 20}, {0, 0}, {0, 1}, {1, 19}}) {
    total += gramfit::Moments::of(std::span(x).subspan(first, count),
                                  std::span(y).subspan(first, count), {.degree = 2});
  }
  const auto expected = gramfit::fit(x, y, {.degree = 2});
  const auto merged = total.solve();
  CHECK(total.rows() == 40 && is_near(merged.intercept, expected.intercept) &&
        is_near(merged.cost, expected.cost));
  CHECK(is_near(merged.coef[0], expected.coef[0]) && is_near(merged.coef[1], expected.coef[1]));
  CHECK_THROWS(total += gramfit::Moments::of(x, y), "cannot be added");
  CHECK(total.rows() == 40);
  CHECK_THROWS(gramfit::Moments().solve(), "no rows");
}

TEST(invalid_input) {
  const Values x{1, 2, 3};
  const double infinity = std::numeric_limits<double>::infinity();
  CHECK_THROWS(gramfit::fit(Values{1, std::nan(""), 3}, x), "X has NaN in row 1, column 0");
  CHECK_THROWS(gramfit::fit(x, Values{1, 2, infinity}), "y has infinity in row 2");
  CHECK_THROWS(gramfit::fit(x, Values{1, 2}), "X has 3 rows, but y has 2");
  CHECK_THROWS(gramfit::fit(Values{}, Values{}), "no rows");
  CHECK_THROWS(gramfit::fit(MatrixView<float>::row_major(nullptr, 3, 1), x), "null");
  CHECK_THROWS(gramfit::fit(x, x, {.weights = Values{1, -1, 1}}), "negative value in row 1");
  CHECK_THROWS(gramfit::fit(x, x, {.weights = Values{0, 0, 0}}), "All weights are zero");
  CHECK_THROWS(gramfit::fit(x, x, {.ridge = -1}), "ridge");
  CHECK_THROWS(gramfit::fit(x, x, {.degree = 0}), "degree");
  CHECK_THROWS(gramfit::fit(x, x, {.threads = -1}), "threads");
  const auto wide = MatrixView<double>::strided(x.data(), 3, 100, 1, 0);
  CHECK_THROWS(gramfit::fit(wide, x, {.degree = 10}), "46897636623980 terms");
  CHECK_THROWS(gramfit::fit(x, x).predict(wide), "100 columns");
  CHECK_THROWS(gramfit::fit(x, x).predict(Values{infinity}), "infinity in row 0");
  CHECK_THROWS(gramfit::Fit().predict(x), "empty");
}
