// The minimum and the maximum of each column, over the active rows.

#include "kernels/blocks.hpp"

namespace gramfit::detail {

template <>
WorkspaceSize get_column_range_workspace<kTarget>(const Layout& layout, Index rows) {
  const Index columns = layout.variable_count + layout.target_count;
  const Index block_rows = get_block_rows(columns + 2, rows);
  return {block_rows, (columns + 2) * get_panel_stride(block_rows), 2 * columns};
}

template <>
void compute_column_range<kTarget>(const Layout& layout, const WorkspaceSize& workspace,
                                   const RowRange& row_range) {
  // The weights only mask rows here, so they are packed as one more target.
  Layout unweighted = layout;
  unweighted.target_count += layout.weighted ? 1 : 0;
  unweighted.weighted = false;
  const Index columns = layout.variable_count + layout.target_count;
  double* const minimum = row_range.sums;
  double* const maximum = row_range.sums + columns;
  constexpr double kInfinity = __builtin_inf();
  for (Index j = 0; j < columns; ++j) {
    minimum[j] = kInfinity;
    maximum[j] = -kInfinity;
  }
  for_each_block(unweighted, workspace, row_range, [&](const Panel& panel, Index, Index rows) {
    const double* const weights = panel.hi + (layout.weighted ? 1 + columns : 0) * panel.stride;
    for (Index j = 0; j < columns; ++j) {
      Vec low = splat(minimum[j]);
      Vec high = splat(maximum[j]);
      for (Index row = 0; row < rows; row += kLanes) {
        const Vec value = load(panel.hi + (1 + j) * panel.stride + row);
        const IntVec is_active = load(weights + row) != 0.0;
        low = select(is_active & (value < low), value, low);
        high = select(is_active & (value > high), value, high);
      }
      for (int lane = 0; lane < kLanes; ++lane) {
        minimum[j] = low[lane] < minimum[j] ? low[lane] : minimum[j];
        maximum[j] = high[lane] > maximum[j] ? high[lane] : maximum[j];
      }
    }
  });
}

}  // namespace gramfit::detail
