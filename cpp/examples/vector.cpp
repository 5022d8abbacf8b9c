// Fits house prices that are held in std::vectors.

#include <gramfit/gramfit.hpp>
#include <iostream>
#include <vector>

int main() {
  // Square feet and bedrooms, row after row.
  const std::vector<double> houses{2104, 3, 1600, 3, 2400, 3, 1416, 2, 3000, 4, 1985, 4};
  const std::vector<double> prices{400, 330, 369, 232, 540, 300};

  const auto X = gramfit::MatrixView<double>::row_major(houses.data(), 6, 2);
  const gramfit::Fit fit = gramfit::fit(X, prices);

  const std::vector<double> errors = fit.standard_errors();
  std::cout << "intercept " << fit.intercept << " ± " << errors[0] << "\n";
  for (std::size_t j = 0; j < fit.coef.size(); ++j) {
    std::cout << fit.names()[j] << " " << fit.coef[j] << " ± " << errors[1 + j] << "\n";
  }
  std::cout << "R² " << fit.r2 << ", first house " << fit.predict(X)[0] << "\n";
}
