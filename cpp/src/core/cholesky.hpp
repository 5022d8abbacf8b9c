#pragma once

#include <vector>

#include "core/matrix.hpp"
#include "runtime/threads.hpp"

namespace gramfit::detail {

// Returns upper triangular U with UᵀU = the leading square block of `gram`. If pivot j is at most
// pivot_tolerance[j], row j of U is zero, which excludes column j from all later columns.
template <class Scalar>
Matrix<Scalar> factorize_cholesky(const Matrix<Scalar>& gram,
                                  const std::vector<double>& pivot_tolerance,
                                  const Context& context);

// Solves U x = b, or Uᵀ x = b if `transposed`, for each column b. Zero pivots give x[j] = 0.
template <class Scalar>
Matrix<Scalar> solve_triangular(const Matrix<Scalar>& upper, Matrix<Scalar> right_hand_side,
                                bool transposed, const Context& context);

template <class Scalar>
Matrix<Scalar> solve_cholesky(const Matrix<Scalar>& upper, Matrix<Scalar> right_hand_side,
                              const Context& context) {
  return solve_triangular(upper, solve_triangular(upper, std::move(right_hand_side), true, context),
                          false, context);
}

}  // namespace gramfit::detail
