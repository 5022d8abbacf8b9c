// A packed block is transposed to rows, with the columns in vector lanes, and each row is added to
// the table row of its cell. A cell's sum depends only on the order of its own rows.

#include "kernels/levels.hpp"

#include "kernels/panel.hpp"

namespace gramfit::detail::levels {
inline namespace GRAMFIT_TARGET {
namespace {

using Level = std::int32_t;

constexpr Index kCachedTableBytes = Index{1} << 18;  // larger tables are prefetched
constexpr Index kPanelValues = Index{1} << 12;       // a panel and its transpose stay in cache
constexpr Index kMinBlockRows = 32;
constexpr Index kPrefetchRows = 32;

// Rows between moves from `recent` to `total`. It bounds the rounding error of a chain.
template <bool IsDoubleDouble>
constexpr Index kChainRows = IsDoubleDouble ? 32 : 128;

template <class V>
GRAMFIT_INLINE void store_as(double* to, V value) {
  if constexpr (sizeof(V) == sizeof(double)) {
    *to = value;
  } else {
    store(to, value);
  }
}

template <class V, bool HasLowWords>
GRAMFIT_INLINE DoubleDoubleOf<V> load_pair(const double* from, Index stride) {
  if constexpr (HasLowWords) return {load_as<V>(from), load_as<V>(from + stride)};
  return {load_as<V>(from), V{}};
}

template <class V, bool HasLowWords>
GRAMFIT_INLINE void store_pair(double* to, Index stride, DoubleDoubleOf<V> value) {
  store_as(to, value.hi);
  if constexpr (HasLowWords) store_as(to + stride, value.lo);
}

template <class V>
GRAMFIT_INLINE void add_to_total(double* total, Index stride, DoubleDoubleOf<V> value) {
  const DoubleDoubleOf<V> high = two_sum(load_as<V>(total), value.hi);
  const DoubleDoubleOf<V> low = two_sum(high.lo, value.lo);
  const DoubleDoubleOf<V> middle = two_sum(load_as<V>(total + stride), low.hi);
  store_pair<V, true>(total, stride, two_sum(high.hi, middle.hi));
  store_as(total + 2 * stride, load_as<V>(total + 2 * stride) + (low.lo + middle.lo));
}

template <class V>
constexpr Index kStep = sizeof(V) == sizeof(double) ? 1 : kLanes;

template <class Code>
void decode(const LevelCodes& codes, Index first, Index rows, Level* __restrict levels) {
  const Index stride = codes.stride;
  const char* const data = codes.data + first * stride;
  const auto level_count = static_cast<std::uint32_t>(codes.level_count);
  if (const Level* const lookup = codes.level_by_code) {
    const auto code_count = static_cast<std::uint64_t>(codes.code_count);
    for (Index row = 0; row < rows; ++row) {
      const auto code = static_cast<std::uint64_t>(Index{load_as<Code>(data + row * stride)});
      levels[row] = code < code_count ? lookup[code] : -1;
    }
    for (Index row = 0; row < rows; ++row)
      levels[row] = static_cast<std::uint32_t>(levels[row]) < level_count ? levels[row] : -1;
    return;
  }
  const auto convert = [&](Index step) __attribute__((always_inline)) {
    for (Index row = 0; row < rows; ++row) {
      const Index code = Index{load_as<Code>(data + row * step)};
      levels[row] = static_cast<std::uint64_t>(code) < level_count ? static_cast<Level>(code) : -1;
    }
  };
  stride == sizeof(Code) ? convert(sizeof(Code)) : convert(stride);
}

void decode_any(const LevelCodes& codes, Index first, Index rows, Level* levels) {
  if (codes.item_size == 1) return decode<std::int8_t>(codes, first, rows, levels);
  if (codes.item_size == 2) return decode<std::int16_t>(codes, first, rows, levels);
  if (codes.item_size == 4) return decode<std::int32_t>(codes, first, rows, levels);
  decode<std::int64_t>(codes, first, rows, levels);
}

// The sizes of the scratch buffers, in doubles.
struct Workspace {
  Index width = 0;  // the largest row stride
  Index panel_columns;
  Index block_rows;
  Index panel_size;
  Index rows_size;

  explicit Workspace(const Pass& pass) {
    for (Index g = 0; g < pass.grouping_count; ++g)
      width = max_index(width, round_up(pass.groupings[g].width, kLanes));
    panel_columns = pass.layout.design_column_count + pass.layout.target_count;
    block_rows = min_index(kBlockRows, round_up(kPanelValues / panel_columns + 1, kMinBlockRows));
    panel_size = (panel_columns + 1) * get_panel_stride(block_rows);
    rows_size = 2 * width * block_rows;
  }
};

// The rows of a block that fall into one partition of a grouping's cells.
struct Selection {
  const Level* cells;
  const Level* rows;
  Index count;
  Index prefetch_end = 0;  // the rows before it prefetch the table row of a later one
};

GRAMFIT_INLINE Index get_bound(const Grouping& grouping, Partition partition, Index side) {
  return grouping.cell_count * (partition.index + side) / partition.count;
}

template <bool IsDoubleDouble>
class Accumulator {
 public:
  Accumulator(const Pass& pass, double* scratch)
      : pass_(pass),
        workspace_(pass),
        unweighted_(pass.layout),
        panel_{scratch, scratch + workspace_.panel_size, get_panel_stride(workspace_.block_rows)},
        rows_(scratch + 2 * workspace_.panel_size),
        levels_(reinterpret_cast<Level*>(rows_ + workspace_.rows_size)),
        packer_(unweighted_, panel_) {
    // The weights are packed as one more target, since a sum takes w and not its square root.
    unweighted_.target_count += pass.layout.weighted ? 1 : 0;
    unweighted_.weighted = false;
    for (Index row = 0; row < kBlockRows; ++row) all_rows_[row] = static_cast<Level>(row);
  }

  void add_block(Index first, Index end, Partition partition, const Table* tables) {
    const Index rows = min_index(workspace_.block_rows, end - first);
    for (Index j = 0; j < pass_.code_column_count; ++j)
      decode_any(pass_.codes[j], first, rows, levels_ + j * kBlockRows);
    bool is_packed = false;
    const auto pack_once = [&] {
      if (!is_packed) pack_rows(first, rows, min_index(first + 2 * rows, end));
      is_packed = true;
    };
    if (pass_.layout.weighted) {
      pack_once();
      skip_inactive_rows(rows);
    }
    for (Index g = 0; g < pass_.grouping_count; ++g) {
      const Grouping& grouping = pass_.groupings[g];
      const Table& table = tables[g];
      const Selection selection = select_rows(grouping, partition, table, rows);
      if (grouping.width == 1 && !pass_.layout.weighted) {
        for (Index i = 0; i < selection.count; ++i) ++table.row_counts[selection.cells[i]];
      } else if (selection.count > 0) {
        pack_once();
        dispatch_scatter(grouping.stride, selection, table);
      }
    }
  }

  [[nodiscard]] Index block_rows() const { return workspace_.block_rows; }

 private:
  static constexpr Index kWords = IsDoubleDouble ? 2 : 1;

  [[nodiscard]] const double* get_weights() const {
    return panel_.hi + workspace_.panel_columns * panel_.stride;
  }

  // Fills `rows_` with w times the design columns and targets of each row.
  void pack_rows(Index first, Index rows, Index prefetch_end) {
    Prefetcher prefetcher(unweighted_, first + rows, prefetch_end);
    const Index padded = round_up(rows, kLanes);
    packer_.pack(first, rows, padded, prefetcher, kFetchValues * 8);
    const Index width = workspace_.width;
    const Index low_offset = workspace_.panel_size;
    const bool weighted = pass_.layout.weighted;
    for (Index column = 0; column < width; column += kLanes) {
      const double* from[kLanes];  // lanes past the last column repeat the constant
      for (Index j = 0; j < kLanes; ++j)
        from[j] =
            panel_.hi + (column + j < workspace_.panel_columns ? column + j : 0) * panel_.stride;
      for (Index row = 0; row < padded; row += kLanes) {
        Vec hi[kLanes];
        Vec lo[kLanes];
        GRAMFIT_UNROLL
        for (Index j = 0; j < kLanes; ++j) {
          auto value = load_pair<Vec, IsDoubleDouble>(from[j] + row, low_offset);
          if (weighted) {
            const auto weight = load_pair<Vec, IsDoubleDouble>(get_weights() + row, low_offset);
            value = IsDoubleDouble ? value * weight : DoubleDoubleOf<Vec>{value.hi * weight.hi};
          }
          hi[j] = value.hi;
          lo[j] = value.lo;
        }
        transpose(hi);
        if constexpr (IsDoubleDouble) transpose(lo);
        GRAMFIT_UNROLL
        for (Index i = 0; i < kLanes; ++i) {
          store_pair<Vec, IsDoubleDouble>(rows_ + (row + i) * kWords * width + column, width,
                                          {hi[i], lo[i]});
        }
      }
    }
  }

  void skip_inactive_rows(Index rows) {
    const double* const weights = get_weights();
    for (Index j = 0; j < pass_.code_column_count; ++j) {
      Level* const levels = levels_ + j * kBlockRows;
      for (Index row = 0; row < rows; ++row) levels[row] = weights[row] != 0.0 ? levels[row] : -1;
    }
  }

  Selection select_rows(const Grouping& grouping, Partition partition, const Table& table,
                        Index rows) {
    const Level* cells = levels_ + grouping.columns[0] * kBlockRows;
    for (Index j = 1; j < grouping.column_count; ++j) {
      const Level* const levels = levels_ + grouping.columns[j] * kBlockRows;
      const auto level_count = static_cast<Level>(pass_.codes[grouping.columns[j]].level_count);
      for (Index row = 0; row < rows; ++row)
        cells_[row] = (cells[row] | levels[row]) < 0 ? -1 : cells[row] * level_count + levels[row];
      cells = cells_;
    }
    const auto begin = static_cast<std::uint32_t>(get_bound(grouping, partition, 0));
    const auto span = static_cast<std::uint32_t>(get_bound(grouping, partition, 1)) - begin;
    const auto is_selected = [&](Level cell) {
      return static_cast<std::uint32_t>(cell) - begin < span;
    };
    std::uint32_t selected_count = 0;
    for (Index row = 0; row < rows; ++row) selected_count += is_selected(cells[row]) ? 1 : 0;
    Selection selection{cells, all_rows_, selected_count};
    if (selection.count > 0 && selection.count < rows) {
      for (Index row = 0, count = 0; row < rows; ++row) {
        const Level cell = cells[row];
        cells_[count] = cell;
        selected_rows_[count] = static_cast<Level>(row);
        count += is_selected(cell) ? 1 : 0;
      }
      selection = {cells_, selected_rows_, selected_count};
    }
    if (grouping.stride > 1 && span * kWords * grouping.stride * 8 > kCachedTableBytes) {
      selection.prefetch_end = selection.count - kPrefetchRows;
      for (Index i = 0; i < min_index(kPrefetchRows, selection.count); ++i)
        prefetch_cell(table, selection.cells[i], grouping.stride);
    }
    return selection;
  }

  GRAMFIT_INLINE static void prefetch_cell(const Table& table, Index cell, Index stride) {
    __builtin_prefetch(table.row_counts + cell);
    for (Index j = 0; j < kWords * stride; j += kCacheLine / 8)
      __builtin_prefetch(table.recent + cell * kWords * stride + j);
  }

  template <Index Stride = 4 * kLanes>
  void dispatch_scatter(Index stride, const Selection& selection, const Table& table) const {
    if constexpr (Stride == 0) {
      stride == 1 ? scatter<double, 1>(1, selection, table)
                  : scatter<Vec, 0>(stride, selection, table);
    } else if (stride == Stride) {
      scatter<Vec, Stride>(stride, selection, table);
    } else {
      dispatch_scatter<Stride - kLanes>(stride, selection, table);
    }
  }

  // A Stride of 0 stands for `runtime_stride`.
  template <class V, Index Stride>
  void scatter(Index runtime_stride, Selection selection, Table table) const {
    const Index stride = Stride > 0 ? Stride : runtime_stride;
    const Index width = workspace_.width;
    const double* const rows = rows_;
    for (Index i = 0; i < selection.count; ++i) {
      if (i < selection.prefetch_end)
        prefetch_cell(table, selection.cells[i + kPrefetchRows], stride);
      const Index cell = selection.cells[i];
      const double* const from = rows + selection.rows[i] * kWords * width;
      double* const to = table.recent + cell * kWords * stride;
      for (Index j = 0; j < stride; j += kStep<V>) {
        if constexpr (IsDoubleDouble) {
          const DoubleDoubleOf<V> sum = two_sum(load_as<V>(to + j), load_as<V>(from + j));
          store_as(to + j, sum.hi);
          store_as(to + stride + j,
                   load_as<V>(to + stride + j) + (sum.lo + load_as<V>(from + width + j)));
        } else {
          store_as(to + j, load_as<V>(to + j) + load_as<V>(from + j));
        }
      }
      const Index row_count = ++table.row_counts[cell];
      if ((row_count & (kChainRows<IsDoubleDouble> - 1)) == 0) [[unlikely]] {
        double* const total = table.total + cell * kTotalWords * stride;
        if (row_count == kChainRows<IsDoubleDouble>)
          __builtin_memset(total, 0, kTotalWords * stride * sizeof(double));
        for (Index j = 0; j < stride; j += kStep<V>) {
          add_to_total(total + j, stride, load_pair<V, IsDoubleDouble>(to + j, stride));
          store_pair<V, IsDoubleDouble>(to + j, stride, {});
        }
      }
    }
  }

  const Pass& pass_;
  Workspace workspace_;
  Layout unweighted_;
  Panel panel_;
  double* rows_;
  Level* levels_;
  Packer<IsDoubleDouble> packer_;
  Level cells_[kBlockRows]{};
  Level selected_rows_[kBlockRows]{};
  Level all_rows_[kBlockRows]{};
};

template <bool IsDoubleDouble>
void accumulate(const Pass& pass, const RowRange& row_range, Partition partition,
                const Table* tables) {
  for (Index g = 0; g < pass.grouping_count; ++g) {
    const Grouping& grouping = pass.groupings[g];
    const Index begin = get_bound(grouping, partition, 0);
    const Index count = get_bound(grouping, partition, 1) - begin;
    const Index row_size = (IsDoubleDouble ? 2 : 1) * grouping.stride;
    __builtin_memset(tables[g].row_counts + begin, 0, count * sizeof(Index));
    if (grouping.width > 1 || pass.layout.weighted)
      __builtin_memset(tables[g].recent + begin * row_size, 0, count * row_size * sizeof(double));
  }
  Accumulator<IsDoubleDouble> accumulator(pass, row_range.scratch);
  for (Index first = row_range.begin; first < row_range.end; first += accumulator.block_rows())
    accumulator.add_block(first, row_range.end, partition, tables);
}

template <class V, bool IsDoubleDouble>
void merge(const Pass& pass, const Grouping& grouping, Index range_count, Partition partition,
           const Table* tables) {
  const Index stride = grouping.stride;
  const Index row_size = (IsDoubleDouble ? 2 : 1) * stride;
  const bool has_counts_only = grouping.width == 1 && !pass.layout.weighted;
  const Index end = get_bound(grouping, partition, 1);
  for (Index cell = get_bound(grouping, partition, 0); cell < end; ++cell) {
    Index row_count = 0;
    for (Index range = 0; range < range_count; ++range)
      row_count += tables[range * pass.grouping_count].row_counts[cell];
    double* const out = tables->recent + cell * row_size;
    if (has_counts_only) {
      store_pair<double, IsDoubleDouble>(out, stride, {static_cast<double>(row_count)});
    } else if (IsDoubleDouble || range_count > 1 || row_count >= kChainRows<IsDoubleDouble>) {
      for (Index j = 0; j < stride; j += kStep<V>) {
        DoubleDoubleOf<V> sum;
        for (Index range = 0; range < range_count; ++range) {
          const Table& table = tables[range * pass.grouping_count];
          sum += load_pair<V, IsDoubleDouble>(table.recent + cell * row_size + j, stride);
          if (table.row_counts[cell] < kChainRows<IsDoubleDouble>) continue;
          const double* const total = table.total + cell * kTotalWords * stride + j;
          sum += load_pair<V, true>(total, stride) + load_as<V>(total + 2 * stride);
        }
        store_pair<V, IsDoubleDouble>(out + j, stride, sum);
      }
    }
    tables->row_counts[cell] = row_count;
  }
}

}  // namespace
}  // namespace GRAMFIT_TARGET

template <>
Index get_row_stride<kTarget>(Index width) {
  return width == 1 ? 1 : round_up(width, kLanes);
}

template <>
Index get_scratch_size<kTarget>(const Pass& pass) {
  const Workspace workspace(pass);
  return 2 * workspace.panel_size + workspace.rows_size + pass.code_column_count * kBlockRows / 2;
}

template <>
void accumulate_level_sums<kTarget>(const Pass& pass, const RowRange& row_range,
                                    Partition partition, const Table* tables) {
  (pass.double_double ? accumulate<true> : accumulate<false>)(pass, row_range, partition, tables);
}

template <>
void merge_level_sums<kTarget>(const Pass& pass, Index range_count, Partition partition,
                               const Table* tables) {
  for (Index g = 0; g < pass.grouping_count; ++g) {
    const bool is_scalar = pass.groupings[g].stride == 1;
    const auto function = pass.double_double
                              ? (is_scalar ? merge<double, true> : merge<Vec, true>)
                              : (is_scalar ? merge<double, false> : merge<Vec, false>);
    function(pass, pass.groupings[g], range_count, partition, tables + g);
  }
}

template <>
void decode_levels<kTarget>(const LevelCodes& codes, Index first, Index rows,
                            std::int32_t* levels) {
  decode_any(codes, first, rows, levels);
}

}  // namespace gramfit::detail::levels
