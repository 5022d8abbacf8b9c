#pragma once

// Multithreaded passes over categorical columns. See gramfit.kernels.levels_protocol.

#include <memory>
#include <span>
#include <vector>

#include "core/column_transform.hpp"
#include "core/row_block.hpp"
#include "kernels/levels.hpp"
#include "runtime/threads.hpp"

namespace gramfit::detail::levels {

// The sums of each grouping are in `recent` of its table.
struct LevelSums {
  std::vector<Table> tables;
  std::unique_ptr<double[]> storage;
};

// Sets the `stride` of each of `groupings`.
LevelSums compute_level_sums(const RowBlock& row_block, const ColumnTransform& transform,
                             std::span<const LevelCodes> codes, std::span<Grouping> groupings,
                             bool double_double, const Context& context);

struct LevelPairs {
  std::vector<std::int32_t> first;
  std::vector<std::int32_t> second;
};

// Returns the sorted distinct pairs of levels, and writes the index of each row's pair, or -1.
LevelPairs encode_pairs(const LevelCodes& first, const LevelCodes& second, Index rows,
                        std::int32_t* pair_codes);

// Entry (row, column) is data[row * row_step + column * column_step].
struct StridedMatrix {
  double* data;
  Index rows;
  Index width;
  Index row_step;
  Index column_step;
};

// values[j] is row-major: levels of codes[j] x out.width.
void add_level_values(const StridedMatrix& out, std::span<const LevelCodes> codes,
                      std::span<const double* const> values, const Context& context);

}  // namespace gramfit::detail::levels
