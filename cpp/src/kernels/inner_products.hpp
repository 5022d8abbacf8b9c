#pragma once

// Moments as square tiles of inner products between panel columns, with rows in the vector lanes.

#include "kernels/panel.hpp"

namespace gramfit::detail {
inline namespace GRAMFIT_TARGET {
namespace inner_products {

enum class Arithmetic : std::uint8_t {
  float64,
  double_double_sums,    // exact products of float64 values
  double_double_values,  // the values have low words too
};

// The side of the largest square tile whose sums fit in registers.
constexpr int get_tile_side(bool double_double) {
  if (kRegisters == 32) return double_double ? 3 : 5;
  return double_double ? 2 : 3;
}

// A one-row tile is latency bound. Where registers allow, the previous tile absorbs that row.
constexpr int get_max_tile_rows(bool double_double) {
  return get_tile_side(double_double) + (kRegisters == 16 ? 1 : 0);
}

constexpr Index get_tile_size(bool double_double) {
  return round_up(Index{get_max_tile_rows(double_double)} * get_tile_side(double_double), kLanes);
}

constexpr Index kBandValues = 46'080;  // panel values that stay resident in L2
constexpr Index kMaxBlockRows = 512;
constexpr double kBiasFactor = 2.25;            // see add_product; a larger one would cost bits
constexpr Index kStepRows = Index{4} * kLanes;  // rows between prefetch calls
constexpr Index kCarryRows = Index{16} * kLanes;

// Short blocks keep the panel and the prefetched rows in cache, and bound the rounding error per
// lane. Long blocks amortize the horizontal sums.
inline Index get_block_rows(const Layout& layout, bool double_double) {
  const Index panel_width = layout.design_column_count + layout.target_count;
  const bool is_long =
      kLanes == 8 ? panel_width <= 8 || panel_width >= 400 : kLanes == 4 && double_double;
  return is_long ? 256 : 128;
}

// Calls visit(first row, row count, first column, offset of the sums) for each tile of the lower
// triangle, except tiles that hold only products of different targets. Returns the size of the
// sums.
template <class Visit>
GRAMFIT_INLINE Index for_each_tile(const Layout& layout, bool double_double, Visit visit) {
  const Index side = get_tile_side(double_double);
  const Index panel_width = layout.design_column_count + layout.target_count;
  const Index full_columns = round_up(layout.design_column_count, side);
  const Index band_columns =
      panel_width * kMaxBlockRows <= kBandValues
          ? full_columns
          : round_up(kBandValues / get_block_rows(layout, double_double) / (double_double ? 2 : 1),
                     side);
  Index offset = kMomentsHeader;
  const Index end = max_index(1, panel_width - (get_max_tile_rows(double_double) - side));
  const auto count_tile_rows = [&](Index i) { return i + side < end ? side : panel_width - i; };
  for (Index band = 0; band < full_columns; band += band_columns) {
    const Index band_end = min_index(band + band_columns, full_columns);
    for (Index i = band; i < end; i += side) {
      for (Index j = band; j < band_end && j <= i; j += side) {
        visit(i, count_tile_rows(i), j, offset);
        offset += get_tile_size(double_double);
      }
    }
  }
  for (Index i = full_columns; i < end; i += side) {
    visit(i, count_tile_rows(i), i, offset);
    offset += get_tile_size(double_double);
  }
  return offset;
}

constexpr int get_sum_index(int row, int column, int side, bool diagonal) {
  return diagonal ? row * (row + 1) / 2 + column : row * side + column;
}

struct Block {
  Panel panel;
  Index rows;
  const double* norms;  // of each panel column; double-double only
  Index prefetch_bytes;
  Index low_word_offset;  // from the high word of a sum to its low word
};

template <int First = 0, int Count>
GRAMFIT_INLINE void add_lanes(const Vec (&sums)[Count], double* to) {
  if constexpr (First < Count) {
    store(to + First, load(to + First) + sum_each<First>(sums));
    add_lanes<First + kLanes>(sums, to);
  }
}

template <int First = 0, int Count>
GRAMFIT_INLINE void add_lanes(const Vec (&hi)[Count], const Vec (&lo)[Count], double* to_hi,
                              double* to_lo) {
  if constexpr (First < Count) {
    const DoubleDoubleOf<Vec> total =
        DoubleDoubleOf<Vec>{load(to_hi + First), load(to_lo + First)} +
        DoubleDoubleOf<Vec>{sum_each<First>(hi), sum_each<First>(lo)};
    store(to_hi + First, total.hi);
    store(to_lo + First, total.lo);
    add_lanes<First + kLanes>(hi, lo, to_hi, to_lo);
  }
}

// `hi` starts at a bias above twice the bound on the sum, so no step changes it by a factor of 2.
// By Sterbenz's lemma hi - total is then exact, and `lo` receives the step's rounding error.
GRAMFIT_INLINE void add_product(Vec a, Vec b, Vec& hi, Vec& lo) {
  if constexpr (GRAMFIT_HAS_FMA != 0) {
    const Vec total = multiply_add(a, b, hi);
    lo += multiply_add(a, b, hi - total);
    hi = total;
  } else {
    const DoubleDoubleOf<Vec> product = two_product(a, b);
    const Vec total = hi + product.hi;
    lo += ((hi - total) + product.hi) + product.lo;
    hi = total;
  }
}

// Moves `lo` into `hi`, which bounds the rounding error of later additions to `lo`.
GRAMFIT_INLINE void renormalize(Vec& hi, Vec& lo) {
  const Vec total = hi + lo;
  lo += hi - total;
  hi = total;
}

template <Arithmetic Mode, int Rows, bool Diagonal>
void accumulate_tile(const Block& block, Index i, Index j, double* sums, Prefetcher& prefetcher) {
  constexpr int kColumns = Diagonal ? Rows : get_tile_side(Mode != Arithmetic::float64);
  constexpr int kCount = get_sum_index(Rows - 1, kColumns - 1, kColumns, Diagonal) + 1;
  const auto for_each_entry = [](auto visit) __attribute__((always_inline)) {
    GRAMFIT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      GRAMFIT_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        if (!Diagonal || c <= r) visit(r, c, get_sum_index(r, c, kColumns, Diagonal));
      }
    }
  };
  const auto get_bias = [&](int r, int c) __attribute__((always_inline)) {
    return splat(kBiasFactor * block.norms[i + r]) * splat(block.norms[j + c]);
  };

  Vec hi[kCount] = {};
  Vec lo[kCount] = {};
  if constexpr (Mode != Arithmetic::float64) {
    for_each_entry([&](int r, int c, int index)
                       __attribute__((always_inline)) { hi[index] = get_bias(r, c); });
  }
  const Index stride = block.panel.stride;
  const Index low = Mode == Arithmetic::double_double_values ? block.panel.lo - block.panel.hi : 0;
  const double* a = block.panel.hi + i * stride;
  const double* b = Diagonal ? a : block.panel.hi + j * stride;
  const Index rows = block.rows;
  const Index prefetch_bytes = block.prefetch_bytes;
  Prefetcher local_prefetcher = prefetcher;
  GRAMFIT_UNROLL
  for (int index = 0; index < kCount; index += 8) __builtin_prefetch(sums + index, 1);
  for (Index row = 0; row < rows; row += kStepRows) {
    local_prefetcher.fetch(prefetch_bytes);
    if (Mode != Arithmetic::float64 && row % kCarryRows == 0 && row > 0) {
      GRAMFIT_UNROLL
      for (int index = 0; index < kCount; ++index) renormalize(hi[index], lo[index]);
    }
    for (const double* const step_end = a + hide_from_optimizer(kStepRows); a < step_end;
         a += kLanes, b += kLanes) {
      Vec right[kColumns];
      Vec left{};
      GRAMFIT_UNROLL
      for (int c = 0; c < kColumns; ++c) right[c] = load(b + c * stride);
      for_each_entry([&](int r, int c, int index) __attribute__((always_inline)) {
        if (c == 0) left = Diagonal ? right[r] : load(a + r * stride);
        if constexpr (Mode == Arithmetic::float64) {
          hi[index] = multiply_add(left, right[c], hi[index]);
        } else {
          add_product(left, right[c], hi[index], lo[index]);
        }
        if constexpr (Mode == Arithmetic::double_double_values) {
          lo[index] = multiply_add(left, load(b + low + c * stride), lo[index]);
          lo[index] = multiply_add(load(a + low + r * stride), right[c], lo[index]);
        }
      });
    }
  }
  prefetcher = local_prefetcher;
  if constexpr (Mode == Arithmetic::float64) {
    add_lanes(hi, sums);
  } else {
    // Each remainder is a multiple of the bias's ulp and smaller than the bias, so lanes add
    // exactly.
    for_each_entry([&](int r, int c, int index)
                       __attribute__((always_inline)) { hi[index] -= get_bias(r, c); });
    add_lanes(hi, lo, sums, sums + block.low_word_offset);
  }
}

template <Arithmetic Mode, int Rows = get_max_tile_rows(Mode != Arithmetic::float64)>
GRAMFIT_INLINE void dispatch_tile(Index rows, const Block& block, Index i, Index j, double* sums,
                                  Prefetcher& prefetcher) {
  if constexpr (Rows > 1) {
    if (rows < Rows) {
      dispatch_tile<Mode, Rows - 1>(rows, block, i, j, sums, prefetcher);
      return;
    }
  }
  if (i == j) {
    accumulate_tile<Mode, Rows, true>(block, i, j, sums, prefetcher);
  } else {
    accumulate_tile<Mode, Rows, false>(block, i, j, sums, prefetcher);
  }
}

template <Arithmetic Mode>
void add_block(const Layout& layout, const Block& block, double* sums, Prefetcher& prefetcher) {
  for_each_tile(layout, Mode != Arithmetic::float64,
                [&](Index i, Index rows, Index j, Index offset) {
                  dispatch_tile<Mode>(rows, block, i, j, sums + offset, prefetcher);
                });
}

inline void compute_column_norms(const Panel& panel, Index panel_width, Index rows, double* norms) {
  for (Index panel_column = 0; panel_column < panel_width; ++panel_column) {
    Vec squares[4] = {};
    for (Index row = 0; row < rows; row += kStepRows) {
      GRAMFIT_UNROLL
      for (Index part = 0; part < 4; ++part) {
        const Vec value = load(panel.hi + panel_column * panel.stride + row + part * kLanes);
        squares[part] = multiply_add(value, value, squares[part]);
      }
    }
    norms[panel_column] =
        __builtin_sqrt(sum_lanes((squares[0] + squares[1]) + (squares[2] + squares[3])));
  }
}

template <bool IsDoubleDouble>
void accumulate_row_range(const Layout& layout, const WorkspaceSize& workspace,
                          const RowRange& row_range) {
  const Index panel_width = layout.design_column_count + layout.target_count;
  const Index stride = get_panel_stride(workspace.block_rows);
  const Panel panel{row_range.scratch,
                    IsDoubleDouble ? row_range.scratch + panel_width * stride : nullptr, stride};
  double* const norms = IsDoubleDouble ? panel.lo + panel_width * stride : nullptr;
  const Index steps =
      (workspace.sums / get_tile_size(IsDoubleDouble)) * (workspace.block_rows / kStepRows);
  // Prefetch the next block at a constant rate. With few columns, packing takes most of the time.
  const Index bytes = Prefetcher::count_bytes(layout, workspace.block_rows);
  const Index packing_bytes = bytes * 7 / (panel_width + 5);
  const Index squares =
      (layout.variable_count + layout.target_count) * workspace.block_rows / kFetchValues;
  const Index pack_prefetch_bytes = divide_up(packing_bytes, max_index(1, squares));
  const Index prefetch_bytes = divide_up((bytes - packing_bytes) * 6 / 5, steps);

  Packer<IsDoubleDouble> packer(layout, panel);
  for (Index first = row_range.begin; first < row_range.end; first += workspace.block_rows) {
    const Index rows = min_index(workspace.block_rows, row_range.end - first);
    const Block block{panel, round_up(rows, kStepRows), norms, prefetch_bytes, workspace.sums};
    Prefetcher prefetcher(layout, first + rows, min_index(first + 2 * rows, row_range.end));
    packer.pack(first, rows, block.rows, prefetcher, pack_prefetch_bytes);
    if constexpr (IsDoubleDouble) {
      compute_column_norms(panel, panel_width, block.rows, norms);
      (packer.has_low_words()
           ? add_block<Arithmetic::double_double_values>
           : add_block<Arithmetic::double_double_sums>)(layout, block, row_range.sums, prefetcher);
    } else {
      add_block<Arithmetic::float64>(layout, block, row_range.sums, prefetcher);
    }
  }
  packer.write_header(row_range.sums);
}

inline WorkspaceSize get_workspace(const Layout& layout, Index rows, bool double_double) {
  const Index panel_width = layout.design_column_count + layout.target_count;
  const Index block_rows =
      min_index(get_block_rows(layout, double_double), round_up(rows, kStepRows));
  const Index panel = panel_width * get_panel_stride(block_rows);
  return {block_rows, double_double ? 2 * panel + panel_width : panel,
          round_up(for_each_tile(layout, double_double, [](auto...) {}), 8)};
}

// Calls visit(panel column, panel column, offset of their sum) once for each pair.
template <class Visit>
GRAMFIT_INLINE void for_each_sum(const Layout& layout, bool double_double, Visit visit) {
  const int side = get_tile_side(double_double);
  for_each_tile(layout, double_double, [&](Index i, Index rows, Index j, Index offset) {
    for (int r = 0; r < rows; ++r) {
      for (int c = 0; c < (i == j ? r + 1 : side); ++c) {
        visit(i + r, j + c, offset + get_sum_index(r, c, side, i == j));
      }
    }
  });
}

}  // namespace inner_products
}  // namespace GRAMFIT_TARGET
}  // namespace gramfit::detail
