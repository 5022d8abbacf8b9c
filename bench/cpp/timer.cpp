// One sample of an implementation, timed here because a call from Python costs more
// than a tiny fit.
#include <algorithm>
#include <chrono>
#include <cstddef>
#include <exception>
#include <string>
#include <vector>

#include "problem.hpp"

// Repeats the call for min_seconds and stores the median time. Returns an
// error, or null.
BENCH_EXPORT const char* measure_call(Implementation implementation, const Problem& problem,
                                      double* answer, double min_seconds, double& median) {
  using Clock = std::chrono::steady_clock;
  static std::string error;
  try {
    std::vector<double> times;
    for (double elapsed = 0; times.empty() || elapsed < min_seconds; elapsed += times.back()) {
      const auto start = Clock::now();
      implementation(problem, answer);
      times.push_back(std::chrono::duration<double>(Clock::now() - start).count());
    }
    std::sort(times.begin(), times.end());
    median = times[times.size() / 2];
    return nullptr;
  } catch (const std::exception& failure) {
    error = failure.what();
    return error.c_str();
  }
}
