#pragma once

// Batched fits, one per vector lane. python/gramfit/kernels/batched_protocol.py specifies each
// kernel.

#include "kernels/kernels.hpp"

namespace gramfit::detail::batched {

constexpr Index kMaxColumns = 101;  // including the target

enum Status : std::uint8_t { kUndecided, kOk, kTooFewRows, kNotFinite, kRedundant, kOverflow };

struct BatchedOptions {
  Index column_count;  // the variables, then the target
  bool double_double;
  bool intercept;
  bool standard_errors;
  double ridge;
  double min_rows;
  const double* squared_storage_error;
  double moment_error;
  double coefficient_tolerance;
  double residual_tolerance;
  double storage_error_tolerance;
  double max_sum;
};

struct BatchedResults {
  std::uint8_t* status;
  Index* n_rows;
  double* r2;
  double* intercept;
  double* coef;
  double* errors;
  const bool* excluded;  // may be null
};

// Segment i has count[i] rows, starting at first[i].
struct Segments {
  const Column* columns;
  const Column* weights;  // may be null
  Index row_count;
  const Index* order;  // may be null
  const Index* first;
  const Index* count;
  Index segment_count;
  Index max_length;
  const double* decay = nullptr;
  Index decay_stride = 0;  // 0 if one factor applies at every position
};

// The rows before each segment that its windows contain.
struct WindowTails {
  const Index* starts;  // may be null
  const Index* suffix_first;
  const Index* suffix_count;
  const double* middle_moments;  // may be null
  const double* middle_decay;    // may be null
};

// Returns the size of one CenteredMoments, in doubles.
template <Isa>
Index get_moments_size(const BatchedOptions& options);

// Returns the scratch size, in doubles, for any kernel below. The scratch must be 64-byte aligned.
template <Isa>
Index get_scratch_size(const BatchedOptions& options, Index max_length, bool is_sliding);

template <Isa>
void compute_segment_moments(const BatchedOptions& options, const Segments& segments,
                             double* moments_data, double* scratch);

// `left_decay` may be null.
template <Isa>
void merge_moments(const BatchedOptions& options, Index count, const double* left,
                   const double* right, const double* left_decay, double* moments_data,
                   double* scratch);

template <Isa>
void solve_moments(const BatchedOptions& options, Index count, const double* moments_data,
                   const Index* fits, const BatchedResults& results, double* scratch);

template <Isa>
void solve_windows(const BatchedOptions& options, const Segments& segments,
                   const WindowTails& tails, const BatchedResults& results, double* scratch);

}  // namespace gramfit::detail::batched
