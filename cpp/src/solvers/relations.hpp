#pragma once

// Verifying the linear relations that the moments propose, on the witness rows.

#include <functional>
#include <span>
#include <vector>

#include "core/witness.hpp"

namespace gramfit::detail {

// Decides whether some combination k of design columns is zero to within rounding.
//
// Each witness row is a constraint |f·k| ≤ tolerance, and the moments add kᵀ·gram·k ≤ margin(k).
// Lawson's algorithm reweights them until k meets all, or until the weighted least-squares
// residual exceeds the weighted tolerance, which proves that no k does.
class RelationVerifier {
 public:
  using Margin = std::function<double(std::span<const double>)>;

  RelationVerifier(const WitnessRows& witness, const ColumnTransform& transform,
                   const Matrix<DoubleDouble>& gram, Margin margin);

  // Whether `column` is a combination of the earlier kept columns of `upper` in every row.
  // `relation` is the least-squares combination, with 1 at `column`.
  [[nodiscard]] bool verify_relation(Index column, std::span<const double> relation,
                                     const Matrix<DoubleDouble>& upper) const;

 private:
  [[nodiscard]] bool is_feasible(const std::vector<Index>& columns, std::span<const double> start,
                                 double scale) const;
  [[nodiscard]] Matrix<DoubleDouble> solve_weighted(const std::vector<Index>& columns,
                                                    const std::vector<double>& weights) const;

  RowPanel panel_;
  PolynomialTerms terms_;
  std::vector<double> storage_epsilon_;
  const Matrix<DoubleDouble>& gram_;
  Margin margin_;
};

}  // namespace gramfit::detail
