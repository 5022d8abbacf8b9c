#pragma once

// Sums by level of categorical columns. See gramfit.kernels.levels_protocol.

#include "kernels/kernels.hpp"

namespace gramfit::detail::levels {

constexpr Index kBlockRows = 256;
constexpr Index kTotalWords = 3;  // a double-double, and the rounding errors of its additions

// Row i has the level level_by_code[code i], or code i if there is no such table.
struct LevelCodes {
  const char* data;
  Index stride;     // bytes from row to row
  Index item_size;  // of the signed codes
  Index level_count;
  const std::int32_t* level_by_code;
  Index code_count;  // the length of level_by_code
};

struct Grouping {
  const Index* columns;  // indices of LevelCodes
  Index column_count;
  Index cell_count;
  Index width;
  Index stride;  // the padded width
};

// The sums of one grouping over one range of rows. A double-double row holds `stride` high words,
// then `stride` low words. Rows are added to `recent`, which moves to `total` at a fixed row count
// of the cell, so that no chain of additions is long.
struct Table {
  double* recent;
  double* total;  // rows of kTotalWords words; uninitialized until the first move
  Index* row_counts;
};

struct Pass {
  Layout layout;
  const LevelCodes* codes;
  Index code_column_count;
  const Grouping* groupings;
  Index grouping_count;
  bool double_double;
};

// The cells [cell_count * index / count, cell_count * (index + 1) / count) of each grouping.
struct Partition {
  Index index;
  Index count;
};

template <Isa>
Index get_row_stride(Index width);

// Returns the doubles of scratch memory that `accumulate_level_sums` needs.
template <Isa>
Index get_scratch_size(const Pass& pass);

// Sets the cells of `partition` in `tables`, one per grouping, to the sums of `row_range`.
template <Isa>
void accumulate_level_sums(const Pass& pass, const RowRange& row_range, Partition partition,
                           const Table* tables);

// Adds the tables of `range_count` ranges in order, into `recent` and `row_counts` of the first.
template <Isa>
void merge_level_sums(const Pass& pass, Index range_count, Partition partition,
                      const Table* tables);

// Writes the levels of `rows` rows from `first`, with -1 where a row has none.
template <Isa>
void decode_levels(const LevelCodes& codes, Index first, Index rows, std::int32_t* levels);

}  // namespace gramfit::detail::levels
