#pragma once

#include <cstddef>
#include <cstdint>
#include <gramfit/fit.hpp>
#include <memory>
#include <span>
#include <vector>

namespace gramfit {

/// The sufficient statistics of least squares for a set of rows. Moments can be added in any order
/// and across any offsets and scales, so they fit data that arrives in batches. Copies are cheap.
class Moments {
 public:
  /// Constructs moments of no rows, to which moments of any shape can be added.
  Moments() = default;

  /// Computes the moments of one batch, which may have no rows.
  /// @param X The variables, one row per observation.
  /// @param Y The targets, one per column, with the rows of X.
  /// @param options Only `weights`, `degree`, `interactions` and `threads` are read.
  /// @throws std::invalid_argument For mismatched shapes, a non-finite value or an invalid option.
  static Moments of(const Columns& X, const Columns& Y, const Options& options = {});

  /// Adds the rows of `other`.
  /// @throws std::invalid_argument If the terms or target counts differ. *this is then unchanged.
  Moments& operator+=(const Moments& other);

  /// @return The moments of the rows of both operands. Throws as operator+= does.
  friend Moments operator+(Moments left, const Moments& right) { return left += right; }

  /// @return The number of rows of positive weight.
  [[nodiscard]] std::int64_t rows() const;

  /// Solves the normal equation for the only target.
  /// @param options Only `intercept`, `ridge`, `redundant` and `threads` are read.
  /// @throws std::invalid_argument For no rows, several targets, weights in `options`, a degree
  /// above 1 that differs from that of the moments, or a redundant term under Redundant::raise.
  [[nodiscard]] Fit solve(const Options& options = {}) const;

  /// As solve(), for any number of targets.
  /// @return One Fit per target.
  [[nodiscard]] std::vector<Fit> solve_targets(const Options& options = {}) const;

  /// @return A lossless, versioned and checksummed encoding, for a file or another process.
  /// It may include a sample of the rows of X, which verifies the rank decision.
  [[nodiscard]] std::vector<std::byte> to_bytes() const;

  /// Decodes the result of to_bytes().
  /// @throws std::invalid_argument If `bytes` is truncated, corrupt, or of an unknown version.
  static Moments from_bytes(std::span<const std::byte> bytes);

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace gramfit
