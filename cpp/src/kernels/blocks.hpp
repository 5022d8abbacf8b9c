#pragma once

// Iterates over a row range in packed blocks, for kernels of low arithmetic intensity.

#include "kernels/panel.hpp"

namespace gramfit::detail {
inline namespace GRAMFIT_TARGET {

constexpr int kGroup = 8;  // vectors of residuals that stay in registers
constexpr Index kGroupRows = Index{kGroup} * kLanes;
constexpr Index kNarrowRows = 128;
constexpr Index kPanelValues = Index{1} << 18;  // wider panels get fewer rows

constexpr Index get_block_rows(Index panel_width, Index rows) {
  const Index fitting = max_index(kGroupRows, kPanelValues / panel_width / kGroupRows * kGroupRows);
  return min_index(min_index(kNarrowRows, fitting), round_up(rows, kGroupRows));
}

// Calls visit(panel, first row, row count) for each block of `row_range`.
template <class Visit>
GRAMFIT_INLINE void for_each_block(const Layout& layout, const WorkspaceSize& workspace,
                                   const RowRange& row_range, Visit visit) {
  const Panel panel{row_range.scratch, nullptr, get_panel_stride(workspace.block_rows)};
  const Index columns = max_index(1, layout.variable_count + layout.target_count);
  const Index prefetch_bytes =
      divide_up(Prefetcher::count_bytes(layout, workspace.block_rows) * kFetchValues,
                columns * workspace.block_rows);
  Packer<false> packer(layout, panel);
  for (Index first = row_range.begin; first < row_range.end; first += workspace.block_rows) {
    const Index rows = min_index(workspace.block_rows, row_range.end - first);
    Prefetcher prefetcher(layout, first + rows, min_index(first + 2 * rows, row_range.end));
    packer.pack(first, rows, round_up(rows, kGroupRows), prefetcher,
                min_index(prefetch_bytes, kFetchValues * 8));
    visit(panel, first, rows);
  }
}

}  // namespace GRAMFIT_TARGET
}  // namespace gramfit::detail
