#pragma once

// A degree-1 model reads each value once or twice, so packing would dominate its cost. These two
// classes evaluate the model and its gradient directly on the caller's memory.

#include "kernels/prefetcher.hpp"
#include "kernels/simd.hpp"

namespace gramfit::detail {
inline namespace GRAMFIT_TARGET {

// Rows [first, first + rows). `values` has one entry for each, padded to whole vectors.
struct Rows {
  Index first;
  Index rows;
  double* values;
  Prefetcher& prefetcher;
  Index prefetch_bytes;  // per kLanes vectors that are read
};

constexpr auto kLoadAll = [](const auto* from)
                              __attribute__((always_inline)) { return load(from); };

// Calls step(index, read) for each vector of `count` values. `read` loads that vector.
template <class Step>
GRAMFIT_INLINE void for_each_vector(Index count, Step step) {
  Index index = 0;
  for (; index + kLanes <= count; index += kLanes) step(index, kLoadAll);
  if (index < count) {
    step(index, [remaining = count - index](const auto* from)
                    __attribute__((always_inline)) { return load_first(from, remaining); });
  }
}

// Reads row-major variables, with columns in the vector lanes.
template <class T>
class RowMajorReader {
 public:
  static Index get_scratch_size(const Layout& layout) {
    return 3 * round_up(layout.variable_count, 8);
  }

  RowMajorReader(const Layout& layout, double* scratch)
      : column_(layout.columns[0]),
        count_(layout.variable_count),
        scale_(scratch),
        offset_(scale_ + round_up(count_, 8)),
        zeros_(offset_ + round_up(count_, 8)) {
    __builtin_memset(scratch, 0, get_scratch_size(layout) * sizeof(double));
    for (Index j = 0; j < count_; ++j) {
      scale_[j] = layout.columns[j].scale;
      offset_[j] = -layout.columns[j].offset;
    }
  }

  // values = the model without its constant.
  void evaluate(const Rows& block, const double* coefficients) const {
    Prefetcher prefetcher = block.prefetcher;
    for (Index row = 0; row < block.rows; row += kLanes) {
      Vec sums[kLanes] = {};
      visit_rows(
          block, row, prefetcher, [&](int i) { return row + i < block.rows; },
          [&](Index j, auto read, const Vec(&values)[kLanes]) __attribute__((always_inline)) {
            const Vec coefficient = read(coefficients + j);
            GRAMFIT_UNROLL
            for (int i = 0; i < kLanes; ++i)
              sums[i] = multiply_add(values[i], coefficient, sums[i]);
          });
      store(block.values + row, sum_each<0>(sums));
    }
    block.prefetcher = prefetcher;
  }

  // gradient += Σ values * variable, skipping rows whose value is 0. `gradient` is padded.
  void add_gradient(const Rows& block, double* gradient) const {
    Prefetcher prefetcher = block.prefetcher;
    for (Index row = 0; row < block.rows; row += kLanes) {
      const double* const factors = block.values + row;
      Vec broadcasts[kLanes];
      GRAMFIT_UNROLL
      for (int i = 0; i < kLanes; ++i) broadcasts[i] = splat(factors[i]);
      visit_rows(
          block, row, prefetcher,
          [&](int i) { return load_as<std::uint64_t>(factors + i) << 1U != 0; },
          [&](Index j, auto, const Vec(&values)[kLanes]) __attribute__((always_inline)) {
            Vec sums[2] = {};
            GRAMFIT_UNROLL
            for (int i = 0; i < kLanes; ++i)
              sums[i % 2] = multiply_add(values[i], broadcasts[i], sums[i % 2]);
            store(gradient + j, load(gradient + j) + (sums[0] + sums[1]));
          });
    }
    block.prefetcher = prefetcher;
  }

 private:
  // Visits kLanes rows, one vector of columns at a time. Inactive rows read as zeros.
  template <class IsActive, class Visit>
  GRAMFIT_INLINE void visit_rows(const Rows& block, Index row, Prefetcher& prefetcher,
                                 IsActive is_active, Visit visit) const {
    const T* rows[kLanes];
    const char* const first = column_.data + (block.first + row) * column_.stride;
    GRAMFIT_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      rows[i] = is_active(i) ? reinterpret_cast<const T*>(first + i * column_.stride)
                             : reinterpret_cast<const T*>(zeros_);
    }
    const Index prefetch_bytes = block.prefetch_bytes;
    for_each_vector(count_, [&](Index j, auto read) __attribute__((always_inline)) {
      if (prefetch_bytes > 0) prefetcher.fetch(prefetch_bytes);
      const Vec scale = load(scale_ + j);
      const Vec offset = load(offset_ + j);
      Vec values[kLanes];
      GRAMFIT_UNROLL
      for (int i = 0; i < kLanes; ++i) values[i] = multiply_add(read(rows[i] + j), scale, offset);
      visit(j, read, values);
    });
  }

  Column column_;
  Index count_;
  double* scale_;
  double* offset_;
  double* zeros_;
};

// Reads column-major variables, with rows in the vector lanes. It uses no Prefetcher: the hardware
// prefetcher is faster on several long columns.
template <class T>
class ColumnMajorReader {
 public:
  ColumnMajorReader(const Layout& layout, double* /*scratch*/) : layout_(layout) {}

  void evaluate(const Rows& block, const double* coefficients) const {
    __builtin_memset(block.values, 0, round_up(block.rows, kLanes) * sizeof(double));
    for_each_group([&]<int Count>(Index j) {
      Vec factors[Count];
      GRAMFIT_UNROLL
      for (int c = 0; c < Count; ++c) factors[c] = splat(coefficients[j + c]);
      double* const out = block.values;
      visit_columns<Count>(
          block, j, [&](Index row, const Vec(&values)[Count]) __attribute__((always_inline)) {
            Vec sum = load(out + row);
            GRAMFIT_UNROLL
            for (int c = 0; c < Count; ++c) sum = multiply_add(values[c], factors[c], sum);
            store(out + row, sum);
          });
    });
  }

  void add_gradient(const Rows& block, double* gradient) const {
    layout_.weighted ? add_products<true>(block, gradient) : add_products<false>(block, gradient);
  }

 private:
  // Rows of weight 0 may hold NaN, so they are masked out.
  template <bool Weighted>
  void add_products(const Rows& block, double* gradient) const {
    for_each_group([&]<int Count>(Index j) {
      Vec sums[Count] = {};
      const double* const factors = block.values;
      visit_columns<Count>(
          block, j, [&](Index row, const Vec(&values)[Count]) __attribute__((always_inline)) {
            const Vec factor = load(factors + row);
            GRAMFIT_UNROLL
            for (int c = 0; c < Count; ++c) {
              const Vec sum = multiply_add(values[c], factor, sums[c]);
              sums[c] = Weighted ? select(factor != 0.0, sum, sums[c]) : sum;
            }
          });
      const Vec totals = sum_each<0>(sums);
      for (int c = 0; c < Count; ++c) gradient[j + c] += totals[c];
    });
  }

  template <int Count = kLanes, class Visit>
  GRAMFIT_INLINE void for_each_group(Visit visit, Index j = 0) const {
    for (; j + Count <= layout_.variable_count; j += Count) visit.template operator()<Count>(j);
    if constexpr (Count > 1) for_each_group<Count / 2>(visit, j);
  }

  template <int Count, class Visit>
  GRAMFIT_INLINE void visit_columns(const Rows& block, Index j, Visit visit) const {
    const T* columns[Count];
    Vec scale[Count];
    Vec offset[Count];
    GRAMFIT_UNROLL
    for (int c = 0; c < Count; ++c) {
      const Column& column = layout_.columns[j + c];
      columns[c] = reinterpret_cast<const T*>(column.data) + block.first;
      scale[c] = splat(column.scale);
      offset[c] = splat(-column.offset);
    }
    for_each_vector(block.rows, [&](Index row, auto read) __attribute__((always_inline)) {
      Vec values[Count];
      GRAMFIT_UNROLL
      for (int c = 0; c < Count; ++c)
        values[c] = multiply_add(read(columns[c] + row), scale[c], offset[c]);
      visit(row, values);
    });
  }

  const Layout& layout_;
};

}  // namespace GRAMFIT_TARGET
}  // namespace gramfit::detail
