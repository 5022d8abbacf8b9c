// The moments of a row range, by inner or outer products according to the layout.

#include "kernels/inner_products.hpp"
#include "kernels/outer_products.hpp"

namespace gramfit::detail {
inline namespace GRAMFIT_TARGET {
namespace {

// Outer products need no horizontal sums and a third of the cache traffic, but their redundant work
// on the diagonal grows with the vector width. With two lanes, their tiles would be too small.
bool uses_outer_products(const Layout& layout, bool double_double) {
  return !double_double && kLanes > 2 && layout.design_column_count >= (kLanes == 4 ? 14 : 400);
}

template <bool IsDoubleDouble>
void unpack(const Layout& layout, const WorkspaceSize& workspace, const double* sums,
            double* products, double* squares) {
  const Index design_column_count = layout.design_column_count;
  const Index panel_width = design_column_count + layout.target_count;
  const auto copy_sum = [&](double* to, Index index, Index from) {
    to[IsDoubleDouble ? 2 * index : index] = sums[from];
    if (IsDoubleDouble) to[2 * index + 1] = sums[from + workspace.sums];
  };
  const auto visit = [&](Index row, Index column, Index from) {
    if (column < design_column_count) copy_sum(products, column * panel_width + row, from);
    if (row < design_column_count) copy_sum(products, row * panel_width + column, from);
    if (row >= design_column_count && row == column)
      copy_sum(squares, row - design_column_count, from);
  };
  if (uses_outer_products(layout, IsDoubleDouble)) {
    outer_products::for_each_sum(layout, visit);
  } else {
    inner_products::for_each_sum(layout, IsDoubleDouble, visit);
  }
}

}  // namespace
}  // namespace GRAMFIT_TARGET

template <>
WorkspaceSize get_moments_workspace<kTarget>(const Layout& layout, Index rows, bool double_double) {
  return uses_outer_products(layout, double_double)
             ? outer_products::get_workspace(layout, rows)
             : inner_products::get_workspace(layout, rows, double_double);
}

template <>
void compute_moments<kTarget>(const Layout& layout, const WorkspaceSize& workspace,
                              bool double_double, const RowRange& row_range) {
  if (uses_outer_products(layout, double_double)) {
    outer_products::accumulate_row_range(layout, workspace, row_range);
  } else if (double_double) {
    inner_products::accumulate_row_range<true>(layout, workspace, row_range);
  } else {
    inner_products::accumulate_row_range<false>(layout, workspace, row_range);
  }
}

template <>
void add_sums<kTarget>(Index count, double* total, const double* part, bool is_part_double_double) {
  for (Index index = 0; index < count; index += kLanes) {
    const DoubleDoubleOf<Vec> added{load(part + index),
                                    is_part_double_double ? load(part + count + index) : Vec{}};
    const DoubleDoubleOf<Vec> sum =
        DoubleDoubleOf<Vec>{load(total + index), load(total + count + index)} + added;
    store(total + index, sum.hi);
    store(total + count + index, sum.lo);
  }
}

template <>
void unpack_moments<kTarget>(const Layout& layout, const WorkspaceSize& workspace,
                             bool double_double, const double* sums, double* products,
                             double* squares) {
  (double_double ? unpack<true> : unpack<false>)(layout, workspace, sums, products, squares);
}

}  // namespace gramfit::detail
