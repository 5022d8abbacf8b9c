#pragma once

#include <optional>
#include <vector>

#include "kernels/kernels.hpp"

namespace gramfit::detail {

// A view of the variables, targets and weights of a set of rows. Rows of weight 0 may hold any
// value, including NaN.
struct RowBlock {
  Index rows = 0;
  Index variable_count = 0;
  std::vector<Column> columns;  // the variables, then the targets
  std::optional<Column> weights;
  std::vector<double> declared_epsilon{};  // overrides the epsilon of the columns' types

  [[nodiscard]] Index width() const { return static_cast<Index>(columns.size()); }
  [[nodiscard]] Index target_count() const { return width() - variable_count; }
  [[nodiscard]] double weight(Index row) const;

  // The largest weight, or 0 if there are no rows.
  [[nodiscard]] double compute_max_weight() const;

  // Returns the error message for a block with no active row.
  [[nodiscard]] const char* get_empty_message() const {
    return rows == 0 ? "X has no rows." : "All weights are zero. At least one must be positive.";
  }

  // Appends the columns of a matrix whose strides are in bytes.
  void append(const void* data, Type type, Index count, Index row_stride, Index column_stride);

  // Returns a view of every `stride`-th row.
  [[nodiscard]] RowBlock subsample_rows(Index stride) const;

  // The machine epsilon of each variable as it is stored; 0 for integers.
  [[nodiscard]] std::vector<double> get_storage_epsilon() const;

  // Throws std::invalid_argument for the first non-finite value or negative weight, if any.
  void check_values() const;
};

inline double get_value(const Column& column, Index row) {
  const char* address = column.data + row * column.stride;
  if (column.type == Type::float64) return *reinterpret_cast<const double*>(address);
  if (column.type == Type::float32) return *reinterpret_cast<const float*>(address);
  if (column.type == Type::uint64)
    return static_cast<double>(*reinterpret_cast<const std::uint64_t*>(address));
  return static_cast<double>(*reinterpret_cast<const std::int64_t*>(address));
}

inline double RowBlock::weight(Index row) const { return weights ? get_value(*weights, row) : 1.0; }

}  // namespace gramfit::detail
