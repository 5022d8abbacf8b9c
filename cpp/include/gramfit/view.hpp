/// Views of the caller's memory. They copy nothing, so the memory must outlive them.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <ranges>

namespace gramfit {

/// The supported element types.
template <class T>
concept Real = std::same_as<T, double> || std::same_as<T, float>;

/// A matrix whose entry (i, j) is data[i * row_stride + j * column_stride].
template <Real T>
struct MatrixView {
  const T* data = nullptr;
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;

  /// Views `rows` x `cols` values at `data`. Strides count elements, and may be negative.
  static MatrixView strided(const T* data, std::integral auto rows, std::integral auto cols,
                            std::integral auto row_stride, std::integral auto column_stride) {
    return {data, static_cast<std::int64_t>(rows), static_cast<std::int64_t>(cols),
            static_cast<std::int64_t>(row_stride), static_cast<std::int64_t>(column_stride)};
  }

  /// Views `rows` x `cols` values at `data`, with each row contiguous.
  static MatrixView row_major(const T* data, std::integral auto rows, std::integral auto cols) {
    return strided(data, rows, cols, cols, 1);
  }

  /// Views `rows` x `cols` values at `data`, with each column contiguous.
  static MatrixView column_major(const T* data, std::integral auto rows, std::integral auto cols) {
    return strided(data, rows, cols, 1, rows);
  }
};

/// The type-erased matrix argument of every function. It converts implicitly from a MatrixView, and
/// from a std::span, std::vector or other contiguous range as one column.
struct Columns {
  Columns() = default;

  template <Real T>
  Columns(const MatrixView<T>& view)  // NOLINT(google-explicit-constructor)
      : data(view.data),
        is_float(std::same_as<T, float>),
        rows(view.rows),
        cols(view.cols),
        row_stride(view.row_stride),
        column_stride(view.column_stride) {}

  template <std::ranges::contiguous_range Range>
    requires Real<std::ranges::range_value_t<Range>>
  Columns(const Range& values)  // NOLINT(google-explicit-constructor)
      : Columns(MatrixView<std::ranges::range_value_t<Range>>::column_major(
            std::ranges::data(values), std::ranges::size(values), 1)) {}

  const void* data = nullptr;
  bool is_float = false;
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
};

}  // namespace gramfit
