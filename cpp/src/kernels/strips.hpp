#pragma once

// Row-major packing, in strips of kLanes columns with one vector per row. Row-major input then
// needs no transpose, and products need no horizontal sums.

#include "kernels/panel.hpp"

namespace gramfit::detail {
inline namespace GRAMFIT_TARGET {

// An odd number of cache lines, as in a panel.
constexpr Index get_strip_stride(Index rows) { return round_up(rows * kLanes, 16) + 8; }

// The leading variables are copied directly to their strips. The other columns follow in panel
// order, through a Packer, which handles every type, polynomials and weights.
class StripPacker {
 public:
  StripPacker(const Layout& layout, Index block_rows, double* scratch)
      : layout_(layout),
        direct_count_(count_direct_variables(layout)),
        indirect_layout_(drop_leading_variables(layout, direct_count_)),
        strips_(scratch),
        stride_(get_strip_stride(block_rows)),
        panel_{scratch + divide_up(count_panel_columns(layout), kLanes) * stride_, nullptr,
               get_panel_stride(block_rows)},
        scales_(panel_.hi + count_panel_columns(indirect_layout_) * panel_.stride),
        packer_(indirect_layout_, panel_) {
    for (Index j = 0; j < direct_count_; ++j) {
      scales_[j] = layout.columns[j].scale;
      scales_[direct_count_ + j] = -layout.columns[j].offset;
    }
  }

  static Index get_scratch_size(const Layout& layout, Index block_rows) {
    return divide_up(count_panel_columns(layout), kLanes) * get_strip_stride(block_rows) +
           (count_panel_columns(layout) - count_direct_variables(layout)) *
               get_panel_stride(block_rows) +
           2 * layout.variable_count;
  }

  static Index count_direct_variables(const Layout& layout) {
    if (layout.design_column_count > 1 + layout.variable_count) return 0;
    Index count = 0;
    while (count + kLanes <= layout.variable_count && is_direct(layout.columns + count))
      count += kLanes;
    return count;
  }

  // Returns the panel column that is stored at `position` in the strips.
  static Index get_panel_column(Index position, Index direct_count) {
    return position < direct_count ? position + 1 : position == direct_count ? 0 : position;
  }

  void pack(Index first, Index rows, Prefetcher& prefetcher) {
    packer_.pack(first, rows, round_up(rows, kLanes), prefetcher, 0);
    // Wide rows are processed in bands, so that each cache line and page is visited once.
    const Index band = direct_count_ > 0 && layout_.columns->stride >= 512 ? 16 : rows;
    for (Index row = 0; row < rows; row += band) {
      const BlockRows block_rows{first, row, min_index(row + band, rows)};
      for (Index j = 0; j < direct_count_; j += kLanes) {
        if (layout_.columns[j].type == Type::float64) {
          pack_direct<double>(j, block_rows);
        } else {
          pack_direct<float>(j, block_rows);
        }
      }
    }
    for (Index panel_column = 0; panel_column < count_panel_columns(indirect_layout_);
         panel_column += kLanes)
      pack_from_panel(panel_column, rows);
  }

  [[nodiscard]] const Packer<false>& packer() const { return packer_; }

 private:
  static Index count_panel_columns(const Layout& layout) {
    return layout.design_column_count + layout.target_count;
  }

  static Layout drop_leading_variables(Layout layout, Index variable_count) {
    layout.columns += variable_count;
    layout.variable_count -= variable_count;
    layout.design_column_count -= variable_count;
    return layout;
  }

  // Whether the next kLanes columns are floating point, and either adjacent or each contiguous.
  static bool is_direct(const Column* columns) {
    const Type type = columns->type;
    if (is_integer(type)) return false;
    if (columns->run >= kLanes) return true;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (columns[lane].type != type || columns[lane].stride != get_item_size(type)) return false;
    }
    return true;
  }

  struct BlockRows {
    Index first;  // row of the block
    Index begin;
    Index end;
  };

  template <class T>
  GRAMFIT_INLINE void pack_direct(Index j, const BlockRows& block_rows) {
    layout_.weighted ? pack_strip<T, true>(j, block_rows) : pack_strip<T, false>(j, block_rows);
  }

  template <class T, bool Weighted>
  GRAMFIT_INLINE void pack_strip(Index j, BlockRows block_rows) {
    const Column* columns = layout_.columns + j;
    const Index stride = columns->stride;
    const Vec scale = load(scales_ + j);
    const Vec offset = load(scales_ + direct_count_ + j);
    double* const strip = strips_ + j / kLanes * stride_;
    const double* const roots = panel_.hi;
    const auto store_row = [&](Index row, Vec raw) __attribute__((always_inline)) {
      Vec value = multiply_add(raw, scale, offset);
      if constexpr (Weighted) {
        const Vec root = splat(roots[row]);
        value = select(root != 0.0, value * root, Vec{});
      }
      store(strip + row * kLanes, value);
    };
    const auto get_address = [&](int lane, Index row) __attribute__((always_inline)) {
      return reinterpret_cast<const T*>(columns[lane].data + (block_rows.first + row) * stride);
    };

    Index row = block_rows.begin;
    if (columns->run >= kLanes) {
      for (; row + kLanes <= block_rows.end; row += kLanes) {
        GRAMFIT_UNROLL
        for (int i = 0; i < kLanes; ++i) store_row(row + i, load(get_address(0, row + i)));
      }
    } else {
      for (; row + kLanes <= block_rows.end; row += kLanes) {
        Vec square[kLanes];
        GRAMFIT_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) square[lane] = load(get_address(lane, row));
        transpose(square);
        GRAMFIT_UNROLL
        for (int i = 0; i < kLanes; ++i) store_row(row + i, square[i]);
      }
    }
    for (; row < block_rows.end; ++row) {
      Vec raw{};
      GRAMFIT_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) raw[lane] = load_as<T>(get_address(lane, row));
      store_row(row, raw);
    }
  }

  // Packs one strip from the panel. Lanes past the last column repeat it, and their sums are
  // unused.
  void pack_from_panel(Index panel_column, Index rows) {
    const double* from[kLanes];
    GRAMFIT_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      from[lane] =
          panel_.hi +
          min_index(panel_column + lane, count_panel_columns(indirect_layout_) - 1) * panel_.stride;
    }
    double* const strip = strips_ + (direct_count_ + panel_column) / kLanes * stride_;
    for (Index row = 0; row < rows; row += kLanes) {
      Vec square[kLanes];
      GRAMFIT_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) square[lane] = load(from[lane] + row);
      transpose(square);
      GRAMFIT_UNROLL
      for (int i = 0; i < kLanes; ++i) store(strip + (row + i) * kLanes, square[i]);
    }
  }

  const Layout& layout_;
  Index direct_count_;
  Layout indirect_layout_;
  double* strips_;
  Index stride_;
  Panel panel_;
  double* scales_;  // of the direct variables, and then their negated offsets
  Packer<false> packer_;
};

}  // namespace GRAMFIT_TARGET
}  // namespace gramfit::detail
