#include "runtime/thread_count.hpp"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <thread>

namespace gramfit::detail {
namespace {

// Returns the smaller limit, where a value of 0 or less means unlimited.
int combine_limits(int current, double limit) {
  if (!(limit > 0) || limit > std::numeric_limits<int>::max()) return current;
  return current == 0 ? static_cast<int>(limit) : std::min(current, static_cast<int>(limit));
}

// Returns ceil(quota / period) of one cgroup, or 0 if its files are missing or it is unlimited.
double read_cgroup_quota(const std::string& directory, bool is_version_2) {
  double quota = 0;
  double period = 0;
  if (is_version_2) {
    std::ifstream(directory + "/cpu.max") >> quota >> period;
  } else {
    std::ifstream(directory + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(directory + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::ceil(quota / period) : 0.0;
}

int count_available_cpus() {
#ifdef __linux__
  cpu_set_t affinity;
  if (sched_getaffinity(0, sizeof affinity, &affinity) == 0) return CPU_COUNT(&affinity);
#endif
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

}  // namespace

int read_cpu_quota(const std::string& root) {
  int quota = 0;
  std::ifstream file(root + "/proc/self/cgroup");
  std::string hierarchy;
  std::string controllers;
  std::string path;
  while (std::getline(file, hierarchy, ':') && std::getline(file, controllers, ':') &&
         std::getline(file, path)) {
    const bool is_version_2 = controllers.empty();
    controllers.insert(controllers.begin(), ',');
    controllers.push_back(',');
    if (!is_version_2 && controllers.find(",cpu,") == std::string::npos) continue;
    const std::string mount = root + (is_version_2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu");
    for (path.push_back('/'); path.find('/') != std::string::npos;) {
      path.resize(path.rfind('/'));
      quota = combine_limits(quota, read_cgroup_quota(mount + path, is_version_2));
    }
  }
  return quota;
}

int get_default_thread_count() {
  // Not a guarded static: a fork during its initialization would deadlock the child.
  static constinit std::atomic<int> cached_quota = -1;
  if (cached_quota < 0) cached_quota = read_cpu_quota("");
  const int count = combine_limits(count_available_cpus(), cached_quota);
  // joblib and Dask set this in their workers to prevent oversubscription.
  const char* limit = std::getenv("OMP_NUM_THREADS");
  if (limit == nullptr) return count;
  char* end = nullptr;
  const auto value = static_cast<double>(std::strtol(limit, &end, 10));
  return *end == '\0' || *end == ',' || *end == ' ' ? combine_limits(count, value) : count;
}

}  // namespace gramfit::detail
