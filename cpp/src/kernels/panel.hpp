#pragma once

// Packing copies a block of rows to a column-major panel in cache, and applies the column
// transform. Later steps then have rows in their vector lanes, for any input layout.

#include "kernels/double_double.hpp"
#include "kernels/prefetcher.hpp"

namespace gramfit::detail {
inline namespace GRAMFIT_TARGET {

struct Panel {
  double* hi;
  double* lo;    // double-double only
  Index stride;  // doubles between panel columns
};

// An odd number of cache lines, so that the panel columns map to different cache sets.
constexpr Index get_panel_stride(Index rows) { return round_up(rows, 16) + 8; }

constexpr Index kFetchValues = 64;

template <bool IsDoubleDouble>
class Packer {
 public:
  Packer(const Layout& layout, const Panel& panel) : layout_(layout), panel_(panel) {}

  // Packs `rows` rows from `first`, and zero-fills up to `padded`, a multiple of kLanes. Prefetches
  // `prefetch_bytes` for every kFetchValues values that it reads.
  void pack(Index first, Index rows, Index padded, Prefetcher& prefetcher, Index prefetch_bytes) {
    first_ = first;
    rows_ = rows;
    padded_ = padded;
    inexact_ = IntVec{};
    const Index columns = layout_.variable_count + layout_.target_count;
    for (Index j = 0; j < columns; j += layout_.columns[j].run) {
      const Column* column = layout_.columns + j;
      const Index panel_column = j < layout_.variable_count
                                     ? 1 + j
                                     : layout_.design_column_count + j - layout_.variable_count;
      if (column->type == Type::float64) {
        pack_run<double>(column, panel_column, prefetcher, prefetch_bytes);
      } else if (column->type == Type::float32) {
        pack_run<float>(column, panel_column, prefetcher, prefetch_bytes);
      } else {
        pack_strided(*column, panel_column, 0);
      }
    }
    expand_monomials();
    if (layout_.weighted) {
      apply_weights();
    } else {
      fill_constant();
    }
  }

  // Whether any low word of the last block is not zero.
  [[nodiscard]] bool has_low_words() const { return any(inexact_); }

  // Writes the MomentsHeader entries for all blocks packed so far.
  void write_header(double* sums) const {
    sums[kRowCount] = sum_lanes(active_count_);
    sums[kMaxWeight] = get_max_weight();
    sums[kLogWeights] = get_log_weight_sum();
  }

 private:
  using Value = DoubleDoubleOf<Vec>;

  [[nodiscard]] double get_max_weight() const {
    double maximum = 0.0;
    for (int lane = 0; lane < kLanes; ++lane)
      maximum = maximum < max_weight_[lane] ? max_weight_[lane] : maximum;
    return layout_.weighted ? maximum : 1.0;
  }

  // Σ ln w over the active rows, from their product.
  [[nodiscard]] double get_log_weight_sum() const {
    if (!layout_.weighted) return 0.0;
    double mantissa = 1.0;
    for (int lane = 0; lane < kLanes; ++lane) mantissa *= product_[lane];
    return __builtin_log(mantissa) +
           0.6931471805599453 * sum_lanes(__builtin_convertvector(product_exponent_, Vec));
  }

  static GRAMFIT_INLINE Value shift_and_scale(Vec raw, Vec scale, Vec offset) {
    if constexpr (IsDoubleDouble) return two_sum(raw * scale, -offset);
    return {multiply_add(raw, scale, -offset), Vec{}};
  }

  static GRAMFIT_INLINE Value multiply(Value a, Value b) {
    if constexpr (IsDoubleDouble) return a * b;
    return {a.hi * b.hi, Vec{}};
  }

  static GRAMFIT_INLINE Value apply_mask(IntVec mask, Value value) {
    return {select(mask, value.hi, Vec{}), select(mask, value.lo, Vec{})};
  }

  static GRAMFIT_INLINE void store_value(const Panel& panel, Index index, Value value,
                                         IntVec& inexact) {
    store(panel.hi + index, value.hi);
    if constexpr (IsDoubleDouble) {
      store(panel.lo + index, value.lo);
      inexact |= reinterpret_cast<IntVec>(value.lo) & INT64_MAX;  // without the sign of a zero
    }
  }

  static GRAMFIT_INLINE Value load_value(const Panel& panel, Index index) {
    if constexpr (IsDoubleDouble) return {load(panel.hi + index), load(panel.lo + index)};
    return {load(panel.hi + index), Vec{}};
  }

  // Calls pack(row) for every kLanes rows, and prefetches once every Step rows.
  template <Index Step, class Pack>
  static GRAMFIT_INLINE void for_each_step(Index row, Index end, Prefetcher& prefetcher,
                                           Index prefetch_bytes, Pack pack) {
    for (; row + Step <= end; row += Step) {
      if (prefetch_bytes > 0) prefetcher.fetch(prefetch_bytes);
      GRAMFIT_UNROLL
      for (Index part = 0; part < Step; part += kLanes) pack(row + part);
    }
    if constexpr (Step > kLanes) {
      for (; row < end; row += kLanes) pack(row);
    }
  }

  template <class T>
  void pack_run(const Column* column, Index panel_column, Prefetcher& prefetcher,
                Index prefetch_bytes) {
    const Index run = column->run;
    if (run == 1 && column->stride == sizeof(T)) {
      pack_contiguous<T>(*column, panel_column, prefetcher, prefetch_bytes);
    } else {
      // Wide rows are processed in bands, so that each page is visited once.
      const Index band = column->stride > 512 ? 16 : rows_;
      const Index full_rows = rows_ / kLanes * kLanes;
      for (Index row = 0; row < full_rows; row += band) {
        for (Index j = 0; j < run; j += kLanes) {
          pack_transposed<T>(min_index(kLanes, run - j), column + j, panel_column + j, row,
                             min_index(row + band, full_rows), prefetcher, prefetch_bytes);
        }
      }
    }
    if (rows_ % kLanes != 0 || rows_ < padded_) {
      for (Index j = 0; j < run; ++j)
        pack_strided(column[j], panel_column + j, rows_ / kLanes * kLanes);
    }
  }

  template <class T>
  GRAMFIT_INLINE void pack_contiguous(const Column& column, Index panel_column,
                                      Prefetcher& prefetcher, Index prefetch_bytes) {
    const T* from = reinterpret_cast<const T*>(column.data) + first_;
    const Vec scale = splat(column.scale);
    const Vec offset = splat(column.offset);
    const Panel panel = panel_;
    const Index full_rows = rows_ / kLanes * kLanes;
    IntVec inexact{};
    const auto pack_vector = [&](Index row) __attribute__((always_inline)) {
      store_value(panel, panel_column * panel.stride + row,
                  shift_and_scale(load(from + row), scale, offset), inexact);
    };
    for_each_step<kFetchValues>(0, full_rows, prefetcher, prefetch_bytes, pack_vector);
    inexact_ |= inexact;
  }

  // Packs Width adjacent row-major columns, by transposing kLanes x kLanes values at a time.
  template <class T, int Width = kLanes>
  GRAMFIT_INLINE void pack_transposed(Index width, const Column* column, Index panel_column,
                                      Index begin, Index end, Prefetcher& prefetcher,
                                      Index prefetch_bytes) {
    if constexpr (Width > 1) {
      if (width < Width) {
        pack_transposed<T, Width - 1>(width, column, panel_column, begin, end, prefetcher,
                                      prefetch_bytes);
        return;
      }
    }
    const Index stride = column->stride;
    const Panel panel = panel_;
    const char* const data = column->data + first_ * stride;
    Vec scale[Width];
    Vec offset[Width];
    GRAMFIT_UNROLL
    for (int j = 0; j < Width; ++j) {
      scale[j] = splat(column[j].scale);
      offset[j] = splat(column[j].offset);
    }
    IntVec inexact{};
    const auto pack_square = [&](Index row) __attribute__((always_inline)) {
      Vec square[kLanes];
      GRAMFIT_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        const T* values = reinterpret_cast<const T*>(data + (row + i) * stride);
        square[i] = Width == kLanes ? load(values) : load_first(values, Width);
      }
      transpose(square);
      GRAMFIT_UNROLL
      for (int j = 0; j < Width; ++j) {
        store_value(panel, (panel_column + j) * panel.stride + row,
                    shift_and_scale(square[j], scale[j], offset[j]), inexact);
      }
    };
    for_each_step<kLanes>(begin, end, prefetcher,
                          divide_up(prefetch_bytes * Width * kLanes, kFetchValues), pack_square);
    inexact_ |= inexact;
  }

  // Packs a column of any type and stride, from row `begin` of the block to the end of the padding.
  void pack_strided(const Column& column, Index panel_column, Index begin) {
    const Vec scale = splat(column.scale);
    for (Index row = begin; row < padded_; row += kLanes) {
      const Value raw = read(column, row);
      Value value = shift_and_scale(raw.hi, scale, splat(column.offset));
      if (is_integer(column.type)) {
        value = IsDoubleDouble ? value + raw.lo * scale : Value{value.hi + raw.lo * scale, Vec{}};
      }
      store_value(panel_, panel_column * panel_.stride + row,
                  apply_mask(first_lanes(rows_ - row), value), inexact_);
    }
  }

  // One vector of a column, with zeros past the last row. Only integers need the low word.
  [[nodiscard]] GRAMFIT_INLINE Value read(const Column& column, Index row) const {
    const Index count = min_index(kLanes, rows_ - row);
    if (count <= 0) return {};
    const char* from = column.data + (first_ + row) * column.stride;
    if (column.type == Type::float32) {
      return {__builtin_convertvector(gather<FloatVec, float>(from, column.stride, count), Vec)};
    }
    if (column.type == Type::float64) return {gather<Vec, double>(from, column.stride, count)};
    const auto values = gather<IntVec, std::int64_t>(from, column.stride, count);
    const Vec high = __builtin_convertvector(values & ~kLowBits, Vec);
    return two_sum(select(high < 0.0, high + get_wraparound(column.type), high),
                   __builtin_convertvector(values & kLowBits, Vec));
  }

  template <class V, class T>
  static GRAMFIT_INLINE V gather(const char* from, Index stride, Index count) {
    if (count == kLanes && stride == sizeof(T)) return load_as<V>(from);
    V values{};
    GRAMFIT_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      values[lane] = lane < count ? load_as<T>(from + lane * stride) : T{};
    }
    return values;
  }

  void expand_monomials() {
    const Panel panel = panel_;
    IntVec inexact{};
    for (Index panel_column = 1 + layout_.variable_count;
         panel_column < layout_.design_column_count; ++panel_column) {
      const Index parent = layout_.parent[panel_column] * panel.stride;
      const Index factor = (1 + layout_.factor[panel_column]) * panel.stride;
      for (Index row = 0; row < padded_; row += kLanes) {
        const Value term =
            multiply(load_value(panel, parent + row), load_value(panel, factor + row));
        store_value(panel, panel_column * panel.stride + row, term, inexact);
      }
    }
    inexact_ |= inexact;
  }

  void fill_constant() {
    if (rows_ != constant_rows_ || padded_ != constant_padded_) {
      for (Index row = 0; row < padded_; row += kLanes) {
        store_value(panel_, row, apply_mask(first_lanes(rows_ - row), {splat(1.0)}), inexact_);
      }
      constant_rows_ = rows_;
      constant_padded_ = padded_;
    }
    active_count_[0] += static_cast<double>(rows_);
  }

  // Returns the mantissa of a positive `value`, and adds its exponent to `product_exponent_`.
  GRAMFIT_INLINE Vec extract_mantissa(Vec value) {
    constexpr std::int64_t kOne = 0x3ff0000000000000;
    const auto bits = reinterpret_cast<IntVec>(value);
    product_exponent_ += (bits >> 52) - 1023;
    return reinterpret_cast<Vec>((bits & 0xfffffffffffff) | kOne);
  }

  void apply_weights() {
    const Column& column = layout_.columns[layout_.variable_count + layout_.target_count];
    const Panel panel = panel_;
    IntVec inexact{};
    for (Index row = 0; row < padded_; row += kLanes) {
      const Value raw = read(column, row);
      // Scaling must not round a negative weight to zero.
      const Value weight{select(raw.hi < 0.0, raw.hi, raw.hi * column.scale),
                         raw.lo * column.scale};
      Value root{square_root(weight.hi)};
      if constexpr (IsDoubleDouble)
        root = apply_mask(weight.hi != 0.0, refine_square_root(weight, root.hi));
      store_value(panel, row, root, inexact);
      active_count_ += select(raw.hi != 0.0, splat(1.0), Vec{});
      max_weight_ = select(weight.hi > max_weight_, weight.hi, max_weight_);
      product_ *= extract_mantissa(select(weight.hi > 0.0, weight.hi, splat(1.0)));
    }
    product_ = extract_mantissa(product_);
    for (Index panel_column = 1; panel_column < layout_.design_column_count + layout_.target_count;
         ++panel_column) {
      for (Index row = 0; row < padded_; row += kLanes) {
        const Index index = panel_column * panel.stride + row;
        const Value root = load_value(panel, row);
        store_value(panel, index,
                    apply_mask(root.hi != 0.0, multiply(load_value(panel, index), root)), inexact);
      }
    }
    inexact_ |= inexact;
  }

  IntVec inexact_{};
  Vec active_count_{};
  Vec max_weight_{};
  Vec product_ = splat(1.0);
  IntVec product_exponent_{};
  const Layout& layout_;
  Panel panel_;
  Index first_ = 0;
  Index rows_ = 0;
  Index padded_ = 0;
  Index constant_rows_ = 0;
  Index constant_padded_ = 0;
};

}  // namespace GRAMFIT_TARGET
}  // namespace gramfit::detail
