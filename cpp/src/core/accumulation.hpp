#pragma once

#include <optional>

#include "core/passes.hpp"

namespace gramfit::detail {

// The moments of `row_block` under a transform that centers it, or nothing if no row is active.
// Throws std::invalid_argument for a non-finite value or a negative weight.
template <class Scalar>
std::optional<MomentMatrix<Scalar>> accumulate_moments(const RowBlock& row_block,
                                                       const PolynomialTerms& terms,
                                                       const Context& context);

}  // namespace gramfit::detail
