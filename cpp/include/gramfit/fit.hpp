#pragma once

#include <cstdint>
#include <gramfit/options.hpp>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace gramfit {

namespace detail {
struct FitState;
struct FitAccess;
}  // namespace detail

/// A fitted model of one target. It holds no training rows, and copies share their internal state.
/// The methods of a default-constructed Fit throw std::invalid_argument.
class Fit {
 public:
  std::vector<double> coef;  ///< One for each term, in the data's own units.
  double intercept = 0.0;    ///< 0 if Options::intercept is false.
  double cost = 0.0;         ///< J = (sum of w r^2 + ridge * |coef|^2) / (2 * sum of w).
  /// Centered if there is an intercept or the terms span a constant, and otherwise uncentered. It
  /// is 1 if the total sum of squares is 0.
  double r2 = 0.0;
  double residual_sd = 0.0;  ///< NaN if there are no residual degrees of freedom.
  std::int64_t rows = 0;     ///< The number of rows of positive weight.
  std::int64_t rank = 0;     ///< The number of independent terms, excluding the intercept.
  std::vector<std::int64_t> redundant;  ///< Indices of terms that depend on earlier ones.

  /// Predicts in centered coordinates, so it stays accurate where a sum over `coef` cancels.
  /// @param X The variables, in the column order of the training data.
  /// @return One prediction per row.
  /// @throws std::invalid_argument For a wrong column count, a non-finite value, or an overflow.
  [[nodiscard]] std::vector<double> predict(const Columns& X) const;

  /// As predict(X), up to rounding, but on the calling thread and without allocating.
  /// @param X The variables, in the column order of the training data.
  /// @param out Receives one prediction per row. It must not overlap X.
  /// @throws std::invalid_argument As predict(X), and if out.size() != X.rows. `out` may then be
  /// partly written.
  void predict(const Columns& X, std::span<double> out) const;

  /// Predicts one row without allocating.
  /// @param row One value per variable.
  /// @throws std::invalid_argument As predict(X).
  [[nodiscard]] double predict_row(std::span<const double> row) const;
  [[nodiscard]] double predict_row(std::span<const float> row) const;

  /// @return The classical standard errors: the intercept's first, if there is one, then each
  /// term's. NaN marks a coefficient that is not identified.
  /// @throws std::invalid_argument After a ridge fit, or a descent that has not converged.
  [[nodiscard]] std::vector<double> standard_errors() const;

  /// @return The classical covariance matrix, row-major, in the order of standard_errors(). The row
  /// and column of a coefficient that is not identified are NaN.
  /// @throws std::invalid_argument As standard_errors().
  [[nodiscard]] std::vector<double> covariance() const;

  /// @return An estimate of the condition number of the centered, scaled terms, or NaN after a
  /// descent that has not converged.
  [[nodiscard]] double condition() const;

  /// @return The name of each term, such as "x0^2*x1".
  [[nodiscard]] std::vector<std::string> names() const;

 private:
  friend struct detail::FitAccess;
  [[nodiscard]] const detail::FitState& get_state() const;

  std::shared_ptr<const detail::FitState> state_;
  std::int64_t target_ = 0;
};

/// Fits least squares by the normal equation, without copying X.
/// @param X The variables, one row per observation.
/// @param y The target: one column with the rows of X.
/// @param options The model, the weights and the thread limit.
/// @throws std::invalid_argument For mismatched shapes, a non-finite value in a row of positive
/// weight, no such row, an invalid option, or a redundant term under Redundant::raise.
Fit fit(const Columns& X, const Columns& y, const Options& options = {});

/// As fit(), for several targets from the same pass over X.
/// @return One Fit per column of Y.
std::vector<Fit> fit_targets(const Columns& X, const Columns& Y, const Options& options = {});

}  // namespace gramfit
