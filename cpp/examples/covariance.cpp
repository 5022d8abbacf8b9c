// Computes the standard error of a difference of two coefficients from their covariance.

#include <cmath>
#include <gramfit/gramfit.hpp>
#include <iostream>
#include <vector>

int main() {
  // Spending on radio and on print, row after row.
  const std::vector<double> spending{1, 4, 2, 1, 3, 5, 4, 2, 5, 7, 6, 3, 7, 8};
  const std::vector<double> sales{17, 18, 24, 23, 33, 31, 39};
  const auto X = gramfit::MatrixView<double>::row_major(spending.data(), 7, 2);
  const gramfit::Fit fit = gramfit::fit(X, sales);

  // Rows and columns are ordered as intercept, radio, print.
  const std::vector<double> covariance = fit.covariance();
  const auto get_entry = [&](int row, int column) { return covariance[3 * row + column]; };
  const double variance = get_entry(1, 1) + get_entry(2, 2) - 2 * get_entry(1, 2);
  std::cout << "radio - print = " << fit.coef[0] - fit.coef[1] << " ± " << std::sqrt(variance)
            << "\n";
}
