#pragma once

#include <functional>

#include "runtime/target.hpp"

namespace gramfit::detail {

// The thread limit and cancellation hook of one call.
struct Context {
  int threads = 0;  // the maximum; 0 means get_default_thread_count()
  // Called between tasks on the calling thread. It throws to cancel the call.
  std::function<void()> poll;
};

// Runs every task once. They start in order, and a single task runs on the calling thread.
void parallel_for(Index tasks, const Context& context, const std::function<void(Index)>& work);

// Runs work(task, sums) on `size` zeroed, aligned doubles, and then merge(sums) in task order, so
// that the total is bitwise identical for any thread count.
void ordered_reduce(Index tasks, Index size, const Context& context,
                    const std::function<void(Index, double*)>& work,
                    const std::function<void(const double*)>& merge);

}  // namespace gramfit::detail
