#pragma once

#include <cstddef>
#include <memory>

#include "runtime/target.hpp"

namespace gramfit::detail {

// Requests transparent huge pages for large buffers, where 4 KB page faults would dominate.
void advise_huge_pages(void* data, std::size_t bytes);

template <class T>
struct HugePageAllocator {
  using value_type = T;

  HugePageAllocator() = default;
  template <class Other>
  explicit HugePageAllocator(const HugePageAllocator<Other>& /*other*/) {}

  T* allocate(std::size_t count) {
    T* data = std::allocator<T>().allocate(count);
    advise_huge_pages(data, count * sizeof(T));
    return data;
  }
  void deallocate(T* data, std::size_t count) { std::allocator<T>().deallocate(data, count); }
  bool operator==(const HugePageAllocator& /*other*/) const = default;
};

// Uninitialized doubles, aligned to a cache line. Each thread caches a few small buffers.
class Scratch {
 public:
  explicit Scratch(Index count);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  [[nodiscard]] double* data() const { return data_; }

  struct Buffer {
    std::unique_ptr<double[]> values;
    Index count = 0;
  };

 private:
  Buffer buffer_;
  double* data_;
};

}  // namespace gramfit::detail
