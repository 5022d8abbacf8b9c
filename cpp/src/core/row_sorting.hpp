#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/target.hpp"

namespace gramfit::detail::batched {

// Stable counting sort of the rows by `codes`, which must be below counts.size(). Rows with a
// negative code are omitted. Returns the number of entries written to `order`.
Index sort_rows(std::span<const std::int32_t> codes, std::span<Index> counts,
                std::span<Index> order);

// For one group, whose ascending `times` begin at position `first`: writes the first position whose
// time is less than `duration` before each time. Time is double or std::uint64_t.
template <class Time>
void find_window_starts(std::span<const Time> times, Time duration, Index first, Index* starts) {
  // With irregular times, a branch on `is_expired` is often mispredicted. Cursors advance without
  // one, and several independent cursors hide the latency of their loads.
  constexpr Index kCursorCount = 4;
  struct Cursor {
    Index start, index, stop;
  };
  const auto is_expired = [=](Index start, Index index) {
    return times[index] - times[start] >= duration;
  };
  const auto advance_cursor = [=](Cursor& cursor) {
    starts[cursor.index] = first + cursor.start;
    const Index step =
        Index{cursor.start < cursor.index} & Index{is_expired(cursor.start, cursor.index)};
    cursor.start += step;
    cursor.index += 1 - step;
  };
  std::array<Cursor, kCursorCount> cursors{};
  for (Index part = 0; part < kCursorCount; ++part) {
    const Index index = std::ssize(times) * part / kCursorCount;
    const Time* const start = std::partition_point(
        times.data(), times.data() + index,
        [&](const Time& time) { return is_expired(&time - times.data(), index); });
    cursors[part] = {start - times.data(), index, std::ssize(times) * (part + 1) / kCursorCount};
  }
  // A step advances `index` by at most 1, so no cursor passes its `stop` in `step_count` steps.
  for (Index step_count = 1; step_count > 0;) {
    step_count = std::ssize(times);
    for (const Cursor& cursor : cursors)
      step_count = std::min(step_count, cursor.stop - cursor.index);
    for (Index step = 0; step < step_count; ++step) {
      for (Cursor& cursor : cursors) advance_cursor(cursor);
    }
  }
  for (Cursor cursor : cursors) {
    while (cursor.index < cursor.stop) advance_cursor(cursor);
  }
}

// Returns the first position of each segment. See `split_windows` in batched_protocol.py.
std::vector<Index> split_windows(std::span<const Index> starts, Index max_length);

}  // namespace gramfit::detail::batched
