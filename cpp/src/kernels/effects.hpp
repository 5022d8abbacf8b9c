#pragma once

// The vectorized loops for absorbed effects. See kernels/effects_protocol.py.

#include "runtime/target.hpp"

namespace gramfit::detail {

// Cells sorted by their level of the eliminated effect. Each of those levels is a group.
struct CellGroups {
  const Index* offsets;        // group_count + 1
  const std::int32_t* levels;  // cells x effect_count, as indices into all the other levels
  const double* weights;       // null if all are 1
  Index group_count;
  Index effect_count;
  Index level_count;
};

constexpr Index kSchurLanes = 4;

struct SchurOperands {
  const double* values;      // level_count x stride
  double* products;          // level_count x stride; added to
  const double* group_sums;  // group_count x width, or null
  double* group_values;      // group_count x width; written if there are group_sums
  Index width;
  Index stride;  // a multiple of kSchurLanes
};

template <Isa>
void apply_schur(const CellGroups& groups, const SchurOperands& operands, Index begin, Index end);

constexpr Index kEffectTileRows = 64;

// One effect in a tile of rows.
struct TileEffect {
  const double* values;                // row-major, with one column per input
  Index offsets[2 * kEffectTileRows];  // into `values`: for the rows of this tile, then of the next
  bool prefetches;
};

// Sets output[j * output_stride + i] to inputs[j][i] minus the effects, for i < count, j < width.
template <Isa>
void subtract_tile(const double* const* inputs, Index width, Index count, const TileEffect* effects,
                   Index effect_count, double* output, Index output_stride);

}  // namespace gramfit::detail
