#include "core/row_sorting.hpp"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <vector>

namespace gramfit::detail::batched {

constexpr Index kPrefetchDistance = 8;

Index sort_rows(std::span<const std::int32_t> codes, std::span<Index> counts,
                std::span<Index> order) {
  std::fill(counts.begin(), counts.end(), 0);
  for (const Index code : codes) {
    if (code >= std::ssize(counts))
      throw std::invalid_argument("codes must be less than the group count.");
    if (code >= 0) ++counts[code];
  }
  std::vector<Index> next(counts.size());
  std::exclusive_scan(counts.begin(), counts.end(), next.begin(), Index{0});
  for (Index row = 0; row < std::ssize(codes); ++row) {
    if (codes[row] < 0) continue;
    const Index position = next[codes[row]]++;
    // Hardware prefetchers do not track one output stream per group.
    __builtin_prefetch(order.data() + std::min(position + kPrefetchDistance, std::ssize(order)), 1);
    order[position] = row;
  }
  return next.empty() ? 0 : next.back();
}

std::vector<Index> split_windows(std::span<const Index> starts, Index max_length) {
  std::vector<Index> firsts;
  for (Index first = 0; first < std::ssize(starts);) {
    firsts.push_back(first);
    const Index max_start = std::min(first, starts[first] + max_length);
    const auto stop = starts.begin() + std::min(first + max_length, std::ssize(starts));
    first = std::find_if(starts.begin() + first + 1, stop,
                         [&](Index start) { return start > max_start; }) -
            starts.begin();
  }
  return firsts;
}

}  // namespace gramfit::detail::batched
