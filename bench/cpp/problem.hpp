// What the harness and an implementation pass each other. bench/suites/cpp.py has the
// other side.
#pragma once

#include <cstdint>

struct Problem {
  double* x;
  double* y;
  double* weights;  // null if unweighted
  std::int64_t rows;
  std::int64_t columns;
  bool row_major;
  int degree;
  double ridge;
  double learning_rate;
  std::int64_t steps;
};

// A fit writes the intercept to `answer`, then the coefficients.
using Implementation = void (*)(const Problem& problem, double* answer);

#define BENCH_EXPORT extern "C" __attribute__((visibility("default")))
