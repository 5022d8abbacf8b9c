#include "core/row_block.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>
#include <string>

#include "kernels/prefetcher.hpp"

namespace gramfit::detail {
namespace {

[[noreturn]] void throw_invalid_value(const std::string& argument_name, double value, Index row,
                                      const std::string& column = "") {
  const char* description = "a negative value";
  if (!std::isfinite(value)) description = std::isnan(value) ? "NaN" : "infinity";
  throw std::invalid_argument(argument_name + " has " + description + " in row " +
                              std::to_string(row) + column + ".");
}

}  // namespace

void RowBlock::append(const void* data, Type type, Index count, Index row_stride,
                      Index column_stride) {
  const bool is_contiguous = column_stride == get_item_size(type) && !is_integer(type);
  columns.reserve(columns.size() + count + 2);
  for (Index j = 0; j < count; ++j) {
    columns.push_back({static_cast<const char*>(data) + j * column_stride, row_stride, type,
                       is_contiguous ? count - j : 1});
  }
}

double RowBlock::compute_max_weight() const {
  double maximum = weights || rows == 0 ? 0.0 : 1.0;
  for (Index row = 0; weights && row < rows; ++row) maximum = std::max(maximum, weight(row));
  return maximum;
}

RowBlock RowBlock::subsample_rows(Index stride) const {
  RowBlock sample = *this;
  sample.rows = divide_up(rows, stride);
  for (Column& column : sample.columns) column.stride *= stride;
  if (sample.weights) sample.weights->stride *= stride;
  return sample;
}

std::vector<double> RowBlock::get_storage_epsilon() const {
  if (!declared_epsilon.empty()) return declared_epsilon;
  std::vector<double> epsilons(variable_count);
  for (Index j = 0; j < variable_count; ++j) {
    if (columns[j].type == Type::float64) epsilons[j] = std::numeric_limits<double>::epsilon();
    if (columns[j].type == Type::float32) epsilons[j] = std::numeric_limits<float>::epsilon();
  }
  return epsilons;
}

void RowBlock::check_values() const {
  for (Index row = 0; row < rows; ++row) {
    const double row_weight = weight(row);
    if (!std::isfinite(row_weight) || row_weight < 0)
      throw_invalid_value("weights", row_weight, row);
    for (Index j = 0; row_weight > 0 && j < width(); ++j) {
      const double value = get_value(columns[j], row);
      if (std::isfinite(value)) continue;
      throw_invalid_value(
          j < variable_count ? "X" : "y", value, row,
          ", column " + std::to_string(j < variable_count ? j : j - variable_count));
    }
  }
}

}  // namespace gramfit::detail
