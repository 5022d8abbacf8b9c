#pragma once

#include <cstdint>
#include <gramfit/view.hpp>

namespace gramfit {

/// The policy for a term that is a linear combination of earlier ones.
enum class Redundant : std::uint8_t {
  share,  ///< The minimum-norm solution, with the intercept outside the norm.
  drop,   ///< The later term gets a coefficient of 0.
  raise,  ///< Throw std::invalid_argument.
};

/// The model and the resources of a call.
struct Options {
  /// One per row, finite and at least 0, or empty for equal weights. Rows of weight 0 are ignored.
  Columns weights{};
  /// Whether the model has a constant term, which the ridge does not penalize.
  bool intercept = true;
  /// Adds ridge * |coef|^2 to the weighted sum of squared residuals. Finite and at least 0.
  double ridge = 0.0;
  /// The polynomial degree, from 1 to 30, for at most 10,000 terms. Their order is x0, x1, x0^2,
  /// x0*x1, x1^2, ...
  int degree = 1;
  /// Whether a polynomial has products of different columns.
  bool interactions = true;
  Redundant redundant = Redundant::share;
  /// The maximum thread count. 0 means the minimum of the CPU affinity, the container's CPU quota
  /// and OMP_NUM_THREADS. Results do not depend on it.
  int threads = 0;
};

}  // namespace gramfit
