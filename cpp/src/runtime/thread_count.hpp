#pragma once

// The default thread count. python/gramfit/core/threads.py applies the same rule to the backends
// that run without this library, and a test compares the two.

#include <string>

namespace gramfit::detail {

// Returns the smallest CPU quota of this process's cgroups (v1 and v2) and their ancestors, rounded
// up, or 0 if there is none. `root` is the directory that contains proc/ and sys/.
int read_cpu_quota(const std::string& root);

// Returns the minimum of the CPU affinity, the CPU quota and OMP_NUM_THREADS.
int get_default_thread_count();

inline int resolve_thread_count(int requested) {
  return requested > 0 ? requested : get_default_thread_count();
}

}  // namespace gramfit::detail
