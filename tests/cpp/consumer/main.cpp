#include <cmath>
#include <gramfit/gramfit.hpp>
#include <iostream>
#include <span>
#include <vector>

// Two columns that differ by 2^-24: only correct double-double arithmetic gives 3 and -2.
int main() {
  std::vector<double> rows;
  std::vector<double> y;
  for (int k = 0; k < 12; ++k) {
    const double first = k % 5;
    const double second = first + (k * k % 7) * 0x1p-24;
    rows.insert(rows.end(), {first, second});
    y.push_back(1 + 3 * first - 2 * second);
  }
  const auto X = gramfit::MatrixView<double>::row_major(rows.data(), 12, 2);
  const gramfit::Fit fit = gramfit::fit(X, std::span<const double>(y));
  std::cout << fit.coef[0] << " " << fit.coef[1] << "\n";
  return std::abs(fit.coef[0] - 3) < 1e-12 && std::abs(fit.coef[1] + 2) < 1e-12 ? 0 : 1;
}
