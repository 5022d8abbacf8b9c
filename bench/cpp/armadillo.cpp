#include <armadillo>

#include "problem.hpp"

namespace {

// A view of the caller's memory. Armadillo is column-major, so it sees a
// row-major X as Xᵀ.
arma::mat make_matrix_view(const Problem& problem) {
  const auto rows = static_cast<arma::uword>(problem.row_major ? problem.columns : problem.rows);
  const auto columns = static_cast<arma::uword>(problem.row_major ? problem.rows : problem.columns);
  return {problem.x, rows, columns, false, true};
}

arma::vec make_vector_view(double* values, std::int64_t size) {
  return {values, static_cast<arma::uword>(size), false, true};
}

}  // namespace

BENCH_EXPORT void armadillo_normal(const Problem& problem, double* answer) {
  const arma::mat M = make_matrix_view(problem);
  const arma::vec y = make_vector_view(problem.y, problem.rows);
  const auto multiply_transposed = [&](const arma::vec& v) {
    return problem.row_major ? arma::vec(M * v) : arma::vec(M.t() * v);
  };
  const arma::vec x_sum = multiply_transposed(arma::ones(y.n_elem));
  const arma::vec x_mean = x_sum / static_cast<double>(problem.rows);
  const double y_mean = arma::mean(y);
  arma::mat gram = problem.row_major ? arma::mat(M * M.t()) : arma::mat(M.t() * M);
  gram -= x_sum * x_mean.t();
  arma::vec coef = make_vector_view(answer + 1, problem.columns);
  coef = arma::solve(gram, multiply_transposed(y) - y_mean * x_sum,
                     arma::solve_opts::fast + arma::solve_opts::likely_sympd);
  answer[0] = y_mean - arma::dot(x_mean, coef);
}

BENCH_EXPORT void armadillo_qr(const Problem& problem, double* answer) {
  const arma::mat M = make_matrix_view(problem);
  const arma::vec y = make_vector_view(problem.y, problem.rows);
  const arma::vec ones = arma::ones(y.n_elem);
  const arma::mat design = problem.row_major ? arma::mat(arma::join_rows(ones, M.t()))
                                             : arma::mat(arma::join_rows(ones, M));
  arma::vec theta = make_vector_view(answer, problem.columns + 1);
  theta = arma::solve(design, y, arma::solve_opts::fast);
}
