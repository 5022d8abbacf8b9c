#pragma once

#include <vector>

#include "core/column_transform.hpp"
#include "core/row_block.hpp"

namespace gramfit::detail {

// The Layout of a RowBlock, with the transform folded into each column's scale and offset.
class TransformedLayout {
 public:
  TransformedLayout(const RowBlock& row_block, const ColumnTransform& transform,
                    bool variables_only = false) {
    const Index count = variables_only ? row_block.variable_count : row_block.width();
    const bool weighted = (row_block.weights || transform.weight_exponent != 0) && !variables_only;
    columns_.reserve(count + 1);
    for (Index j = 0; j < count; ++j) {
      Column& column = columns_.emplace_back(row_block.columns[j]);
      column.scale = scale_by_power_of_two(1.0, -transform.exponent[j]);
      column.offset = transform.shift[j] * column.scale;
    }
    if (weighted) {
      static constexpr double kOne = 1.0;
      const Column ones{reinterpret_cast<const char*>(&kOne)};
      columns_.emplace_back(row_block.weights.value_or(ones)).scale =
          scale_by_power_of_two(1.0, -transform.weight_exponent);
    }
    layout = {columns_.data(),
              row_block.variable_count,
              transform.design_column_count(),
              count - row_block.variable_count,
              weighted,
              transform.terms.parents(),
              transform.terms.factors()};
  }

  Layout layout{};

 private:
  std::vector<Column> columns_;
};

}  // namespace gramfit::detail
