#include "core/level_passes.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/transformed_layout.hpp"
#include "runtime/dispatch.hpp"
#include "runtime/memory.hpp"
#include "runtime/thread_count.hpp"

namespace gramfit::detail::levels {
namespace {

constexpr Index kMinTaskValues = Index{1} << 16;  // amortizes waking a thread
constexpr Index kMaxRangeCount = 32;
constexpr Index kRowsPerCell = 64;       // amortizes clearing and merging the tables of a range
constexpr Index kMinRowsPerCell = 4;     // bounds the memory of a second range's tables
constexpr Index kMaxPartitionCount = 8;  // each one reads every row of its range
constexpr Index kAlignment = 8;          // doubles

// Each range of rows has its own tables, so their count depends on the shape alone.
Index choose_range_count(Index rows, Index row_size, Index table_size) {
  const Index rows_per_cell = rows * row_size / std::max<Index>(1, table_size);
  const Index affordable =
      std::max(rows_per_cell / kRowsPerCell, std::min<Index>(2, rows_per_cell / kMinRowsPerCell));
  const Index count = std::min({kMaxRangeCount, affordable, rows * row_size / kMinTaskValues});
  return static_cast<Index>(std::bit_floor(static_cast<std::uint64_t>(count | 1)));
}

// Threads beyond the ranges share a table by cells. That changes no sum.
Index choose_partition_count(Index range_count, Index value_count, const Context& context) {
  const Index threads = context.threads > 0 ? context.threads : get_default_thread_count();
  const Index tasks = std::min(threads, value_count / kMinTaskValues);
  return std::clamp<Index>(tasks / range_count, 1, kMaxPartitionCount);
}

// The offsets of one range's tables in their two buffers.
struct TableLayout {
  std::vector<Index> recent;
  std::vector<Index> row_counts;
  std::vector<Index> total;
  Index size = 0;
  Index total_size = 0;

  TableLayout(std::span<const Grouping> groupings, bool double_double) {
    for (const Grouping& grouping : groupings) {
      const Index value_count = round_up(grouping.cell_count * grouping.stride, kAlignment);
      recent.push_back(size);
      row_counts.push_back(size += (double_double ? 2 : 1) * value_count);
      size += round_up(grouping.cell_count, kAlignment);
      total.push_back(total_size);
      total_size += kTotalWords * value_count;
    }
  }

  void append_tables(double* sums, double* totals, std::vector<Table>& tables) const {
    for (std::size_t g = 0; g < recent.size(); ++g) {
      tables.push_back(
          {sums + recent[g], totals + total[g], reinterpret_cast<Index*>(sums + row_counts[g])});
    }
  }
};

std::vector<std::int32_t> decode_all(const LevelCodes& codes, Index rows) {
  std::vector<std::int32_t> levels(rows);
  dispatch([&]<Isa isa>() { decode_levels<isa>(codes, 0, rows, levels.data()); });
  return levels;
}

}  // namespace

LevelSums compute_level_sums(const RowBlock& row_block, const ColumnTransform& transform,
                             std::span<const LevelCodes> codes, std::span<Grouping> groupings,
                             bool double_double, const Context& context) {
  return dispatch([&]<Isa isa>() {
    Index row_size = 0;
    for (Grouping& grouping : groupings) {
      grouping.stride = get_row_stride<isa>(grouping.width);
      row_size += (double_double ? 2 : 1) * grouping.stride + 1;
    }
    const TransformedLayout view(row_block, transform);
    const Pass pass{view.layout,      codes.data(),          std::ssize(codes),
                    groupings.data(), std::ssize(groupings), double_double};
    const TableLayout layout(groupings, double_double);
    const Index rows = row_block.rows;
    const Index range_count = choose_range_count(rows, row_size, layout.size);
    const Index partition_count = choose_partition_count(range_count, rows * row_size, context);

    LevelSums result{{}, std::unique_ptr<double[]>(new double[layout.size + kAlignment])};
    double* sums = result.storage.get();
    advise_huge_pages(sums, layout.size * sizeof(double));
    sums += kAlignment - reinterpret_cast<std::uintptr_t>(sums) / sizeof(double) % kAlignment;
    const Scratch later_sums((range_count - 1) * layout.size);
    const Scratch totals(range_count * layout.total_size);
    for (Index range = 0; range < range_count; ++range) {
      layout.append_tables(range == 0 ? sums : later_sums.data() + (range - 1) * layout.size,
                           totals.data() + range * layout.total_size, result.tables);
    }
    const Index step = round_up(divide_up(rows, range_count), kBlockRows);
    parallel_for(range_count * partition_count, context, [&](Index task) {
      const Index range = task / partition_count;
      const Scratch scratch(get_scratch_size<isa>(pass));
      const RowRange row_range{range * step, std::min(rows, (range + 1) * step), scratch.data(),
                               nullptr};
      accumulate_level_sums<isa>(pass, row_range, {task % partition_count, partition_count},
                                 result.tables.data() + range * pass.grouping_count);
    });
    const Index merge_count =
        std::clamp<Index>(range_count * layout.size / kMinTaskValues, 1, kMaxRangeCount);
    parallel_for(merge_count, context, [&](Index task) {
      merge_level_sums<isa>(pass, range_count, {task, merge_count}, result.tables.data());
    });
    result.tables.resize(groupings.size());
    return result;
  });
}

LevelPairs encode_pairs(const LevelCodes& first, const LevelCodes& second, Index rows,
                        std::int32_t* pair_codes) {
  // A counting sort groups the rows by their first level. Then only the distinct second levels
  // of each group are sorted.
  struct Entry {
    std::int32_t row;
    std::int32_t second;
  };
  const std::vector<std::int32_t> first_levels = decode_all(first, rows);
  dispatch([&]<Isa isa>() { decode_levels<isa>(second, 0, rows, pair_codes); });
  std::vector<std::int32_t> ends(first.level_count + 1);
  for (Index row = 0; row < rows; ++row) {
    if (first_levels[row] < 0) pair_codes[row] = -1;
    if (pair_codes[row] >= 0) ++ends[first_levels[row] + 1];
  }
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  std::vector<Entry, HugePageAllocator<Entry>> entries(ends.back());
  for (Index row = 0; row < rows; ++row) {
    if (pair_codes[row] >= 0)
      entries[ends[first_levels[row]]++] = {static_cast<std::int32_t>(row), pair_codes[row]};
  }
  LevelPairs pairs;
  std::vector<std::int32_t> pair_by_second(second.level_count, -1);
  for (std::int32_t level = 0, begin = 0; level < first.level_count; begin = ends[level++]) {
    const std::span<const Entry> group(entries.data() + begin, ends[level] - begin);
    const auto first_pair = static_cast<std::int32_t>(pairs.second.size());
    for (const Entry& entry : group) {
      if (pair_by_second[entry.second] >= first_pair) continue;
      pair_by_second[entry.second] = first_pair;
      pairs.second.push_back(entry.second);
    }
    std::sort(pairs.second.begin() + first_pair, pairs.second.end());
    pairs.first.resize(pairs.second.size(), level);
    for (std::int32_t pair = first_pair; pair < std::ssize(pairs.second); ++pair)
      pair_by_second[pairs.second[pair]] = pair;
    for (const Entry& entry : group) pair_codes[entry.row] = pair_by_second[entry.second];
  }
  return pairs;
}

void add_level_values(const StridedMatrix& out, std::span<const LevelCodes> codes,
                      std::span<const double* const> values, const Context& context) {
  const Index row_size = std::max<Index>(1, out.width * std::ssize(codes));
  const Index step = round_up(divide_up(kMinTaskValues, row_size), kBlockRows);
  parallel_for(divide_up(out.rows, step), context, [&](Index task) {
    const Index end = std::min(out.rows, (task + 1) * step);
    std::int32_t levels[kBlockRows];
    for (Index first = task * step; first < end; first += kBlockRows) {
      const Index rows = std::min(kBlockRows, end - first);
      for (std::size_t j = 0; j < codes.size(); ++j) {
        dispatch([&]<Isa isa>() { decode_levels<isa>(codes[j], first, rows, levels); });
        for (Index column = 0; column < out.width; ++column) {
          double* const to = out.data + first * out.row_step + column * out.column_step;
          const double* const from = values[j] + column;
          for (Index row = 0; row < rows; ++row) {
            if (levels[row] >= 0) to[row * out.row_step] += from[levels[row] * out.width];
          }
        }
      }
    }
  });
}

}  // namespace gramfit::detail::levels
