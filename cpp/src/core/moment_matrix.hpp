#pragma once

#include <vector>

#include "core/column_transform.hpp"

namespace gramfit::detail {

// The moments of [1 X y] under `transform`: the sufficient statistics of least squares.
template <class Scalar>
struct MomentMatrix {
  ColumnTransform transform;
  Matrix<Scalar> products;              // design columns x (design columns + targets)
  Matrix<Scalar> squares;               // 1 x targets: Σ w y²
  Index rows = 0;                       // rows of positive weight
  double max_weight = 0;                // the largest weight
  std::vector<double> storage_epsilon;  // the machine epsilon of each variable as it was stored
  double log_weights = 0;               // Σ ln w in the data's units, for the log-likelihood

  [[nodiscard]] Index design_column_count() const { return products.rows(); }
  [[nodiscard]] Index target_count() const { return squares.cols(); }
  [[nodiscard]] double weight() const { return to_float64(products(0, 0)); }
  [[nodiscard]] Scalar cross(Index i, Index t) const {
    return products(i, design_column_count() + t);
  }

  // Returns the sum of squares of a panel column: the design columns, then the targets.
  [[nodiscard]] double diagonal(Index panel_column) const {
    return to_float64(panel_column < design_column_count()
                          ? products(panel_column, panel_column)
                          : squares(0, panel_column - design_column_count()));
  }

  // The mean of u and of u², for column j of [X y].
  [[nodiscard]] double mean(Index j) const {
    return to_float64(products(0, get_panel_column(j))) / weight();
  }
  [[nodiscard]] double mean_square(Index j) const {
    return diagonal(get_panel_column(j)) / weight();
  }

  [[nodiscard]] Index get_panel_column(Index j) const {
    return j < transform.variable_count() ? 1 + j
                                          : design_column_count() + j - transform.variable_count();
  }

  struct Residuals {
    Matrix<Scalar> cross_products;  // Σ w f r, for r = target - model
    std::vector<double> squares;    // Σ w r²
  };

  [[nodiscard]] Residuals compute_residual_products(const Matrix<Scalar>& coefficients) const;

  // Returns Σ w y² for target t, about its mean if `centered`, and otherwise about zero.
  [[nodiscard]] double compute_total_squares(Index t, bool centered) const;

  // Returns the moments of the same rows under `other`, which has the same terms.
  [[nodiscard]] MomentMatrix apply_transform(const ColumnTransform& other) const;

  // Returns the moments of the union of both sets of rows. Neither may be empty.
  [[nodiscard]] MomentMatrix merge(const MomentMatrix& other) const;
};

extern template struct MomentMatrix<double>;
extern template struct MomentMatrix<DoubleDouble>;

}  // namespace gramfit::detail
