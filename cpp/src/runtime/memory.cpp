#include "runtime/memory.hpp"

#include <array>
#include <utility>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace gramfit::detail {
namespace {

constexpr Index kCacheLineValues = 8;
constexpr Index kMaxCachedValues = Index{1} << 19;  // 4 MB

// Scratch lifetimes nest, so one cached buffer per nesting depth is likely to be large enough.
struct BufferCache {
  std::array<Scratch::Buffer, 4> buffers;
  std::size_t depth = 0;
};

thread_local BufferCache buffer_cache;

}  // namespace

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kHugePage = std::size_t{1} << 21;
  if (bytes >= 2 * kHugePage && std::align(kHugePage, kHugePage, data, bytes) != nullptr) {
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
#endif
}

Scratch::Scratch(Index count) {
  BufferCache& cache = buffer_cache;
  if (cache.depth < cache.buffers.size() && cache.buffers[cache.depth].count >= count) {
    buffer_ = std::exchange(cache.buffers[cache.depth], {});
  }
  if (!buffer_.values) {
    buffer_ = {std::unique_ptr<double[]>(new double[count + kCacheLineValues]), count};
    advise_huge_pages(buffer_.values.get(), count * sizeof(double));
  }
  ++cache.depth;
  const auto address = reinterpret_cast<std::uintptr_t>(buffer_.values.get());
  data_ = buffer_.values.get() + (kCacheLineValues - address / sizeof(double) % kCacheLineValues);
}

Scratch::~Scratch() {
  BufferCache& cache = buffer_cache;
  if (--cache.depth < cache.buffers.size() && buffer_.count <= kMaxCachedValues) {
    cache.buffers[cache.depth] = std::move(buffer_);
  }
}

}  // namespace gramfit::detail
