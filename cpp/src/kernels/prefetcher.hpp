#pragma once

#include "kernels/kernels.hpp"

namespace gramfit::detail {
inline namespace GRAMFIT_TARGET {

constexpr Index kCacheLine = 64;

constexpr std::int64_t kLowBits = 2047;  // a 64-bit integer without them is exact in float64

constexpr bool is_integer(Type type) { return type == Type::int64 || type == Type::uint64; }

// What to add to a negative result of reading an integer of this type as int64.
constexpr double get_wraparound(Type type) { return type == Type::uint64 ? 0x1p64 : 0.0; }

constexpr Index get_item_size(Type type) { return type == Type::float32 ? 4 : 8; }

// Prefetches to the L2 cache. `address` is an integer, since it may be past the end of an array.
GRAMFIT_INLINE void prefetch(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(*-no-int-to-ptr)
}

// Prefetches the next block of rows, a few cache lines per call, so that memory transfers overlap
// the arithmetic on the current block.
class Prefetcher {
 public:
  Prefetcher(const Layout& layout, Index begin, Index end)
      : next_(layout.columns),
        last_(next_ + (begin < end ? count_columns(layout) : 0)),
        begin_(begin),
        rows_(end - begin) {}

  // Returns the bytes to prefetch for `rows` rows.
  static Index count_bytes(const Layout& layout, Index rows) {
    Index count = 0;
    for (Index j = 0; j < count_columns(layout); j += layout.columns[j].run) {
      if (is_dense(layout.columns[j])) count += rows * layout.columns[j].stride;
    }
    return count;
  }

  // Returns the bytes per `fetch` that cover `rows` rows in `calls` calls. A call reads one range.
  static Index get_bytes_per_call(const Layout& layout, Index rows, Index calls) {
    Index ranges = 0;
    for (Index j = 0; j < count_columns(layout); j += layout.columns[j].run) {
      if (is_dense(layout.columns[j])) ++ranges;
    }
    return ranges == 0
               ? 0
               : divide_up(count_bytes(layout, rows), ranges * max_index(1, calls / ranges));
  }

  GRAMFIT_INLINE void fetch(Index bytes) {
    if (address_ >= end_address_ && !advance_range()) return;
    for (Index offset = 0; offset < bytes; offset += kCacheLine) prefetch(address_ + offset);
    address_ += bytes;
  }

 private:
  static Index count_columns(const Layout& layout) {
    return layout.variable_count + layout.target_count + (layout.weighted ? 1 : 0);
  }

  // Whether at least half of the bytes in the column's address range are read.
  static bool is_dense(const Column& column) {
    return column.stride > 0 && column.stride <= 2 * column.run * get_item_size(column.type);
  }

  GRAMFIT_INLINE bool advance_range() {
    while (next_ < last_) {
      const Column& column = *next_;
      next_ += column.run;
      if (is_dense(column)) {
        address_ = reinterpret_cast<std::uintptr_t>(column.data + begin_ * column.stride);
        end_address_ = address_ + rows_ * column.stride;
        return true;
      }
    }
    return false;
  }

  const Column* next_ = nullptr;
  const Column* last_ = nullptr;
  Index begin_ = 0;
  Index rows_ = 0;
  std::uintptr_t address_ = 0;
  std::uintptr_t end_address_ = 0;
};

}  // namespace GRAMFIT_TARGET
}  // namespace gramfit::detail
