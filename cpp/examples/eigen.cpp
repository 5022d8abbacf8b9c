// Fits a block of an Eigen matrix without copying it.

#include <Eigen/Core>
#include <gramfit/gramfit.hpp>
#include <iostream>

// Views any Eigen expression with direct memory access: a matrix, a block or a Map.
template <class Dense>
auto make_view(const Dense& matrix) {
  return gramfit::MatrixView<typename Dense::Scalar>::strided(
      matrix.data(), matrix.rows(), matrix.cols(), matrix.rowStride(), matrix.colStride());
}

int main() {
  const Eigen::MatrixXd table = Eigen::MatrixXd::Random(10'000, 5);
  const auto X = table.leftCols(3);
  const Eigen::VectorXd y = X * Eigen::Vector3d(2, -1, 0.5) + 0.01 * table.col(4);

  const gramfit::Fit fit = gramfit::fit(make_view(X), make_view(y));
  std::cout << Eigen::Map<const Eigen::RowVector3d>(fit.coef.data()) << "\n";
}
