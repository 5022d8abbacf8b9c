#pragma once

// Dictionary encoding of byte strings and of integers. The codes are ranks of the distinct keys, so
// they do not depend on the thread count.

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/threads.hpp"

namespace gramfit::detail {

using Code = std::int32_t;

// A view of a byte string. `head`, `tail` and `size` identify one of up to 16 bytes.
struct ByteKey {
  static constexpr Index kNullSize = -1;

  std::uint64_t head;  // the first 8 bytes, padded with zeros
  std::uint64_t tail;  // the last 8 bytes, or `head` if there are fewer
  const char* data;
  Index size;

  static ByteKey make_null() { return {0, 0, nullptr, kNullSize}; }

  // `readable_size` bytes at `data` may be read. With 8 or more, no branch depends on `size`.
  static ByteKey from_bytes(const char* data, Index size, Index readable_size) {
    std::uint64_t head = 0, tail = 0;
    if (readable_size < 8) [[unlikely]] {
      std::copy_n(data, size, reinterpret_cast<char*>(&head));
      return {head, head, data, size};
    }
    const Index head_size = std::min<Index>(size, 8);
    std::memcpy(&head, data, 8);
    std::memcpy(&tail, data + (size - head_size), 8);
    constexpr std::uint64_t kOnes = ~std::uint64_t{0};
    const Index half = 4 * head_size;  // a single shift by 64 bits is undefined
    const std::uint64_t mask = ~(
        std::endian::native == std::endian::little ? kOnes << half << half : kOnes >> half >> half);
    return {head & mask, tail & mask, data, size};
  }
};

// Writes the keys of the rows from `first_row` on. Threads call it concurrently.
using KeyReader = std::function<void(Index first_row, std::span<ByteKey> keys)>;
// Returns the indices that put the distinct `keys` in order. It runs on the calling thread.
using KeySorter = std::function<std::vector<Code>(const std::vector<std::string_view>& keys)>;

struct Dictionary {
  std::vector<std::string_view> keys;  // sorted; they point into the encoded column
  Index null_count = 0;
};

// A KeySorter for unsigned bytes, which for UTF-8 is the order of the code points.
std::vector<Code> argsort_bytes(const std::vector<std::string_view>& keys);

// Writes the index of each row's key to `codes`, or -1 for a null.
Dictionary encode_bytes(const KeyReader& read_keys, const KeySorter& argsort, std::span<Code> codes,
                        const Context& context);

// Writes the rank of each of get_value(row) to `codes` through a lookup table, and returns the
// sorted distinct values. Returns none, and writes nothing, if their range is too wide for a table.
template <class Integer, class Getter>
std::vector<Integer> encode_narrow_range(Getter get_value, std::span<Code> codes,
                                         const Context& context) {
  constexpr Index kTaskRowCount = 1 << 17, kMaxRangePerRow = 2, kMaxSmallRange = 256;
  const Index row_count = std::ssize(codes), task_count = divide_up(row_count, kTaskRowCount);
  if (row_count == 0) return {};
  const auto run_tasks = [&](auto work) {
    parallel_for(task_count, context, [&](Index task) {
      work(task, task * kTaskRowCount, std::min(row_count, (task + 1) * kTaskRowCount));
    });
  };
  std::vector<Integer> bounds(2 * task_count);
  run_tasks([&bounds, get_value](Index task, Index first, Index last) {
    Integer minimum = get_value(first), maximum = minimum;
    for (Index row = first; row < last; ++row) {
      minimum = std::min(minimum, get_value(row));
      maximum = std::max(maximum, get_value(row));
    }
    bounds[2 * task] = minimum;
    bounds[2 * task + 1] = maximum;
  });
  const auto to_word = [](Integer value) { return static_cast<std::uint64_t>(+value); };
  const std::uint64_t base = to_word(std::ranges::min(bounds));
  const std::uint64_t range = to_word(std::ranges::max(bounds)) - base;
  const Index max_range = std::min<Index>(kMaxRangePerRow * row_count + kMaxSmallRange,
                                          std::numeric_limits<Code>::max());
  if (range >= static_cast<std::uint64_t>(max_range)) return {};

  std::vector<std::atomic<bool>> is_used(range + 1);
  run_tasks([=, flags = is_used.data()](Index, Index first, Index last) {
    for (Index row = first; row < last; ++row) {
      const std::uint64_t offset = to_word(get_value(row)) - base;
      // The bound holds unless another thread changes the column.
      if (offset > range) continue;
      if (!flags[offset].load(std::memory_order_relaxed))
        flags[offset].store(true, std::memory_order_relaxed);
      codes[row] = static_cast<Code>(offset);
    }
  });
  std::vector<Integer> keys;
  std::vector<Code> code_by_offset(range + 1);
  for (std::uint64_t offset = 0; offset <= range; ++offset) {
    code_by_offset[offset] = static_cast<Code>(keys.size());
    if (is_used[offset]) keys.push_back(static_cast<Integer>(base + offset));
  }
  if (keys.size() <= range) {
    run_tasks([=, table = code_by_offset.data()](Index, Index first, Index last) {
      for (Index row = first; row < last; ++row)
        codes[row] = table[std::min<std::uint64_t>(static_cast<std::uint32_t>(codes[row]), range)];
    });
  }
  return keys;
}

}  // namespace gramfit::detail
