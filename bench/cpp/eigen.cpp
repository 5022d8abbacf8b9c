#include <Eigen/Cholesky>
#include <Eigen/QR>

#include "problem.hpp"

namespace {

using Eigen::Map;
using Eigen::MatrixXd;
using Eigen::VectorXd;
using RowMajorMatrix = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

template <typename Solve>
void visit_x(const Problem& problem, Solve solve) {
  if (problem.row_major) {
    solve(Map<const RowMajorMatrix>(problem.x, problem.rows, problem.columns));
  } else {
    solve(Map<const MatrixXd>(problem.x, problem.rows, problem.columns));
  }
}

// The centered normal equation. `compute_gram` needs to fill only the lower triangle
// of XᵀX.
template <typename Gram>
void solve_normal(const Problem& problem, double* answer, Gram compute_gram) {
  visit_x(problem, [&](const auto& X) {
    const Map<const VectorXd> y(problem.y, problem.rows);
    const VectorXd x_sum = X.transpose() * VectorXd::Ones(problem.rows);
    const VectorXd x_mean = x_sum / static_cast<double>(problem.rows);
    const double y_mean = y.mean();
    MatrixXd gram = compute_gram(X);
    gram.noalias() -= x_sum * x_mean.transpose();
    Map<VectorXd> coef(answer + 1, problem.columns);
    coef = Eigen::LLT<Eigen::Ref<MatrixXd>>(gram).solve(X.transpose() * y - y_mean * x_sum);
    answer[0] = y_mean - x_mean.dot(coef);
  });
}

}  // namespace

// Eigen's general product has threads and its triangular one has half the work,
// so both run.
BENCH_EXPORT void eigen_llt_product(const Problem& problem, double* answer) {
  solve_normal(problem, answer, [](const auto& X) -> MatrixXd { return X.transpose() * X; });
}

BENCH_EXPORT void eigen_llt_triangle(const Problem& problem, double* answer) {
  solve_normal(problem, answer, [](const auto& X) {
    MatrixXd gram = MatrixXd::Zero(X.cols(), X.cols());
    gram.selfadjointView<Eigen::Lower>().rankUpdate(X.transpose());
    return gram;
  });
}

BENCH_EXPORT void eigen_qr(const Problem& problem, double* answer) {
  MatrixXd design(problem.rows, problem.columns + 1);
  design.col(0).setOnes();
  visit_x(problem, [&](const auto& X) { design.rightCols(problem.columns) = X; });
  const Eigen::HouseholderQR<Eigen::Ref<MatrixXd>> in_place(design);
  Map<VectorXd>(answer, problem.columns + 1) =
      in_place.solve(Map<const VectorXd>(problem.y, problem.rows));
}
