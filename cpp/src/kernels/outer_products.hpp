#pragma once

// Float64 moments as a sum of outer products of rows. A tile multiplies broadcast values of one
// strip by three strips, which stay in the L1 cache while the later strips are streamed.

#include "kernels/strips.hpp"

namespace gramfit::detail {
inline namespace GRAMFIT_TARGET {
namespace outer_products {

constexpr int kStrips = 3;
constexpr Index kBand = Index{kStrips} * kLanes;  // panel columns
constexpr Index kCorner = Index{2} * kLanes;      // columns of a diagonal tile
constexpr Index kTileSize = kBand * kLanes;
constexpr Index kBlockRows = 64;  // longer sums would add rounding error
constexpr Index kFetchRows = 16;  // rows between prefetch calls

// Calls visit(first row, first column, offset of the sums) for each tile of the lower triangle,
// except tiles that hold only products of different targets. Returns the size of the sums.
template <class Visit>
GRAMFIT_INLINE Index for_each_tile(const Layout& layout, Visit visit) {
  const Index panel_width = layout.design_column_count + layout.target_count;
  Index offset = kMomentsHeader;
  for (Index j = 0; j < panel_width; j += j < layout.design_column_count ? kBand : kCorner) {
    const Index end = j < layout.design_column_count ? panel_width : j + 1;
    for (Index i = j; i < end; i += i == j ? kCorner : kLanes) {
      visit(i, j, offset);
      offset += kTileSize;
    }
  }
  return offset;
}

constexpr int count_row_strips(int row, bool corner) { return corner ? 1 + row / kLanes : kStrips; }

// Returns the index of the first vector of sums in `row` of a tile.
constexpr int get_sum_index(int row, bool corner) {
  return !corner ? row * kStrips : row < kLanes ? row : 2 * row - kLanes;
}

struct Block {
  const double* strips;
  Index stride;
  Index rows;
  Index prefetch_bytes;
};

template <int Rows, bool Corner>
void accumulate_tile(const Block& block, Index i, Index j, double* sums, Prefetcher& prefetcher) {
  constexpr int kCount = get_sum_index(Rows, Corner);
  constexpr int kWidth = count_row_strips(Rows - 1, Corner);
  constexpr bool kAlternates = kCount <= 6;  // two accumulator sets hide FMA latency
  const Index stride = block.stride;
  const Index prefetch_bytes = block.prefetch_bytes;
  const double* a = block.strips + i / kLanes * stride;
  const double* b = block.strips + j / kLanes * stride;
  const auto add_row = [&](Vec(&part)[kCount]) __attribute__((always_inline)) {
    Vec right[kWidth];
    GRAMFIT_UNROLL
    for (int c = 0; c < kWidth; ++c) right[c] = load(b + c * stride);
    GRAMFIT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec left = splat(a[r / kLanes * stride + r % kLanes]);
      GRAMFIT_UNROLL
      for (int c = 0; c < kWidth; ++c) {
        const int index = get_sum_index(r, Corner) + c;
        if (c < count_row_strips(r, Corner))
          part[index] = multiply_add(left, right[c], part[index]);
      }
    }
    a += kLanes;
    b += kLanes;
  };

  Prefetcher local_prefetcher = prefetcher;
  GRAMFIT_UNROLL
  for (int index = 0; index < kCount * kLanes; index += 8) __builtin_prefetch(sums + index, 1);
  Vec even[kCount] = {};
  Vec odd[kCount] = {};
  for (Index remaining = block.rows; remaining > 0; remaining -= kFetchRows) {
    local_prefetcher.fetch(prefetch_bytes);
    const double* const step_end =
        a + hide_from_optimizer(min_index(kFetchRows, remaining)) * kLanes;
    while (kAlternates && a + kLanes < step_end) {
      add_row(even);
      add_row(odd);
    }
    while (a < step_end) add_row(even);
  }
  GRAMFIT_UNROLL
  for (Index index = 0; index < kCount; ++index) {
    const Vec sum = kAlternates ? even[index] + odd[index] : even[index];
    store(sums + index * kLanes, load(sums + index * kLanes) + sum);
  }
  prefetcher = local_prefetcher;
}

template <bool Corner, int Rows = Corner ? kCorner : kLanes>
GRAMFIT_INLINE void dispatch_tile(Index rows, const Block& block, Index i, Index j, double* sums,
                                  Prefetcher& prefetcher) {
  if constexpr (Rows > 1) {
    if (rows < Rows) {
      dispatch_tile<Corner, Rows - 1>(rows, block, i, j, sums, prefetcher);
      return;
    }
  }
  accumulate_tile<Rows, Corner>(block, i, j, sums, prefetcher);
}

inline WorkspaceSize get_workspace(const Layout& layout, Index rows) {
  const Index block_rows = min_index(kBlockRows, round_up(rows, kFetchRows));
  return {block_rows, StripPacker::get_scratch_size(layout, block_rows),
          for_each_tile(layout, [](Index, Index, Index) {})};
}

inline void accumulate_row_range(const Layout& layout, const WorkspaceSize& workspace,
                                 const RowRange& row_range) {
  const Index panel_width = layout.design_column_count + layout.target_count;
  const Index steps = workspace.sums / kTileSize * (workspace.block_rows / kFetchRows);
  const Index prefetch_bytes =
      Prefetcher::get_bytes_per_call(layout, workspace.block_rows, steps - steps / 7);

  StripPacker packer(layout, workspace.block_rows, row_range.scratch);
  for (Index first = row_range.begin; first < row_range.end; first += workspace.block_rows) {
    const Block block{row_range.scratch, get_strip_stride(workspace.block_rows),
                      min_index(workspace.block_rows, row_range.end - first), prefetch_bytes};
    Prefetcher prefetcher(layout, first + block.rows,
                          min_index(first + 2 * block.rows, row_range.end));
    packer.pack(first, block.rows, prefetcher);
    for_each_tile(layout, [&](Index i, Index j, Index offset) {
      if (i == j) {
        dispatch_tile<true>(panel_width - i, block, i, j, row_range.sums + offset, prefetcher);
      } else {
        dispatch_tile<false>(panel_width - i, block, i, j, row_range.sums + offset, prefetcher);
      }
    });
  }
  packer.packer().write_header(row_range.sums);
}

// Calls visit(panel column, panel column, offset of their sum) once for each pair.
template <class Visit>
GRAMFIT_INLINE void for_each_sum(const Layout& layout, Visit visit) {
  const Index panel_width = layout.design_column_count + layout.target_count;
  const Index direct_count = StripPacker::count_direct_variables(layout);
  for_each_tile(layout, [&](Index i, Index j, Index offset) {
    for (int r = 0; r < min_index(i == j ? kCorner : kLanes, panel_width - i); ++r) {
      for (Index c = 0; c < min_index(kBand, i + r - j + 1); ++c) {
        visit(StripPacker::get_panel_column(i + r, direct_count),
              StripPacker::get_panel_column(j + c, direct_count),
              offset + Index{get_sum_index(r, i == j)} * kLanes + c);
      }
    }
  });
}

}  // namespace outer_products
}  // namespace GRAMFIT_TARGET
}  // namespace gramfit::detail
