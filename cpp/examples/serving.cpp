// Predicts one row, and a batch into a reusable buffer. Neither call allocates.

#include <array>
#include <gramfit/gramfit.hpp>
#include <iostream>

int main() {
  // Distance in km and stop count, row after row.
  const std::array<double, 10> trips{2, 1, 5, 4, 9, 3, 12, 8, 20, 6};
  const std::array<double, 5> minutes{8, 19, 25, 41, 52};
  const auto X = gramfit::MatrixView<double>::row_major(trips.data(), 5, 2);
  const gramfit::Fit fit = gramfit::fit(X, minutes);

  std::cout << "7 km with 2 stops: " << fit.predict_row(std::array{7.0, 2.0}) << " minutes\n";

  std::array<double, 5> predictions{};
  fit.predict(X, predictions);
  for (const double prediction : predictions) std::cout << prediction << "\n";
}
