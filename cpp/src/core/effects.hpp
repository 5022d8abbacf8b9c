#pragma once

// The loops over rows, cells and levels for absorbed effects. kernels/effects_protocol.py specifies
// each function. Matrices are row-major unless noted.

#include <span>
#include <vector>

#include "core/row_block.hpp"
#include "kernels/effects.hpp"
#include "runtime/threads.hpp"

namespace gramfit::detail {

struct EffectValues {
  const std::int32_t* codes;  // one per row; a code outside the levels selects the last
  const double* values;       // level_count x columns
  Index level_count;
};

// `high` and `low` are column-major. The arithmetic is compensated if `low` is not null.
void subtract_effects(const RowBlock& row_block, std::span<const EffectValues> effects,
                      double* high, double* low, const Context& context);

// Returns false if a code is out of range.
bool label_components(std::span<const std::int32_t> left, std::span<const std::int32_t> right,
                      Index left_count, std::span<std::int32_t> labels);

struct EffectCodes {
  const std::int32_t* codes;  // one per cell
  std::span<const std::int32_t> level_by_code;
};

// `offsets` has one more entry than there are groups. Both weights are null, or neither is. Returns
// false if a code is out of range.
bool group_cells(std::span<const std::int32_t> group_codes, std::span<const EffectCodes> effects,
                 const double* weights, std::span<Index> offsets, std::int32_t* levels,
                 double* sorted_weights);

// Overwrites operands.products. `operands.stride` must equal `operands.width`.
void apply_schur(const CellGroups& groups, const SchurOperands& operands, const Context& context);

void compute_schur_matrix(const CellGroups& groups, double* matrix, const Context& context);

struct LaplacianFactor {
  std::vector<Index> offsets{0};
  std::vector<std::int32_t> neighbors;
  std::vector<double> multipliers;
  std::vector<double> inverse_pivots;
};

// `groups` must have one effect.
LaplacianFactor factorize_laplacian(const CellGroups& groups);

// `factor` has a group for each level, and the multipliers as weights. Solves in place.
void solve_laplacian(const CellGroups& factor, const double* inverse_pivots, Index width,
                     double* values);

}  // namespace gramfit::detail
