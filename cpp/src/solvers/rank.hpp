#pragma once

// The rank decision, null vectors, and the minimum-norm solution.

#include <functional>
#include <span>
#include <stdexcept>
#include <vector>

#include "core/solution.hpp"
#include "core/witness.hpp"
#include "runtime/threads.hpp"

namespace gramfit::detail {

// Relative to a column's sum of squares.
constexpr double kDoubleDoubleTolerance = kResolution * kResolution;

// N such that kᵀNk bounds Σ w (f·k)² for a relation k that held before rounding.
template <class Scalar>
class RoundingErrorBound {
 public:
  explicit RoundingErrorBound(const MomentMatrix<Scalar>& moments);

  [[nodiscard]] const std::vector<double>& diagonal() const { return diagonal_; }
  void subtract_from(Matrix<Scalar>& gram) const;
  [[nodiscard]] double compute_quadratic_form(std::span<const double> relation) const;

 private:
  [[nodiscard]] double compute_product(Index i, Index j) const;

  const MomentMatrix<Scalar>& moments_;
  std::vector<double> variance_;  // of each variable's rounding
  std::vector<double> diagonal_;
};

struct RankDecision {
  Matrix<DoubleDouble> upper;  // the Cholesky factor, with a zero row for each redundant column
  bool is_revised = false;     // whether the rows refuted a relation that the moments proposed
};

// Factorizes `gram`, the Gram matrix of `moments` with any penalty. A column is dropped if the
// moments propose a relation and the witness rows, if there are any, confirm it. `diagonal` holds
// the sums of squares to which the errors of `gram` are relative.
RankDecision decide_rank(const MomentMatrix<DoubleDouble>& moments,
                         const Matrix<DoubleDouble>& gram, const std::vector<double>& diagonal,
                         bool intercept,
                         const std::function<std::optional<WitnessRows>()>& get_witness,
                         const Context& context);

// Marks each variable outside `null_vectors` as exact, so that later stages keep the rank.
void clear_unused_epsilons(MomentMatrix<DoubleDouble>& moments, const Matrix<double>& null_vectors);

// Throws if the unshifted `gram` has lost columns that the shifted `moments` resolve.
void check_unshifted_rank(const MomentMatrix<DoubleDouble>& moments,
                          const Matrix<DoubleDouble>& gram, const std::vector<double>& diagonal,
                          const Context& context);

// Throws if the terms of `minimum_norm` cancel far more than those of `basic`.
template <class Scalar>
void check_cancellation(const MomentMatrix<Scalar>& moments, const Matrix<DoubleDouble>& basic,
                        const Matrix<Scalar>& minimum_norm) {
  constexpr double kMaxCancellation = 1e12;  // in squares: fitted values keep 10 digits
  for (Index t = 0; t < moments.target_count(); ++t) {
    double before = moments.diagonal(moments.design_column_count() + t);
    double after = 0;
    for (Index i = 0; i < moments.design_column_count(); ++i) {
      before += moments.diagonal(i) * square(basic(i, t).hi);
      after += moments.diagonal(i) * square(to_float64(minimum_norm(i, t)));
    }
    if (!(after <= kMaxCancellation * before)) {
      throw std::invalid_argument(
          "The redundant columns differ too much in size for a minimum-norm solution. "
          "Rescale them, or pass redundant=\"drop\".");
    }
  }
}

// For each dropped column, its combination with earlier ones that is zero on the data.
class NullSpace {
 public:
  template <class Scalar>
  NullSpace(const Matrix<Scalar>& gram, const Matrix<Scalar>& upper,
            const ColumnTransform& transform, const std::vector<Index>& dropped,
            const std::vector<double>& gram_diagonal,
            const std::vector<double>& rounding_error_bound, const Context& context);

  // The equivalent solution whose reported slopes have the minimum Euclidean norm.
  [[nodiscard]] Matrix<DoubleDouble> compute_minimum_norm_solution(
      Matrix<DoubleDouble> solution) const;

  // The equivalent solution whose reported coefficients are 0 on the dropped terms.
  [[nodiscard]] Matrix<DoubleDouble> zero_dropped_coefficients(Matrix<DoubleDouble> solution) const;

  // The combinations in the data's units, each with 1 at its own term.
  [[nodiscard]] Matrix<double> compute_null_vectors() const;

 private:
  [[nodiscard]] Matrix<DoubleDouble> remove_shift(const Matrix<DoubleDouble>& polynomials) const;
  [[nodiscard]] Matrix<DoubleDouble> select_dropped(const Matrix<DoubleDouble>& polynomials) const;

  const ColumnTransform& transform_;
  const std::vector<Index>& dropped_;
  const Context& context_;
  Matrix<DoubleDouble> vectors_;
};

}  // namespace gramfit::detail
