#include "core/effects.hpp"

#include <algorithm>

#include "convert.hpp"

namespace gramfit::bindings {
namespace {

using CastInt32Array = py::array_t<std::int32_t, py::array::c_style | py::array::forcecast>;
using ColumnMajorArray = py::array_t<double, py::array::f_style>;

// A validated copy of the references in a CellGroups of kernels.effects_protocol.
struct GroupArrays {
  GroupArrays(Int64Array offset_array, CastInt32Array level_array, py::handle cell_weights,
              Index level_count)
      : offsets(std::move(offset_array)), levels(std::move(level_array)) {
    require(offsets.ndim() == 1 && offsets.size() > 0 && levels.ndim() == 2 && levels.shape(1) > 0,
            "offsets must be 1-D and not empty, and levels must be 2-D with a column.");
    const Index* const first = offsets.data();
    require(first[0] == 0 && first[offsets.size() - 1] == levels.shape(0) &&
                std::is_sorted(first, first + offsets.size()),
            "offsets must ascend from 0 to the number of cells.");
    const auto limit = static_cast<std::int32_t>(level_count);
    std::int32_t sign_bits = 0;
    for (const std::int32_t level : std::span(levels.data(), levels.size())) {
      sign_bits |= level < 0 || level >= limit ? -1 : 0;
    }
    require(sign_bits == 0, "levels must be from 0 to level_count - 1.");
    view = {first, levels.data(), nullptr, offsets.size() - 1, levels.shape(1), level_count};
    if (cell_weights.is_none()) return;
    weights = py::cast<Float64Array>(cell_weights);
    require(weights.size() == levels.shape(0), "weights must have one value per cell.");
    view.weights = weights.data();
  }

  Int64Array offsets;
  CastInt32Array levels;
  Float64Array weights;
  CellGroups view{};
};

// Converts and validates `groups` on first use, and keeps the result in its cache.
py::object get_group_arrays(py::handle groups) {
  const py::dict cache = groups.attr("cache");
  if (!cache.contains("compiled")) {
    cache["compiled"] =
        GroupArrays(py::cast<Int64Array>(groups.attr("offsets")),
                    py::cast<CastInt32Array>(groups.attr("levels")), groups.attr("weights"),
                    py::cast<Index>(groups.attr("level_count")));
  }
  return cache["compiled"];
}

bool has_shape(const py::array& array, Index rows, Index cols) {
  return array.ndim() == 2 && array.shape(0) == rows && array.shape(1) == cols;
}

py::tuple call_subtract(py::handle rows, const py::sequence& codes, const py::sequence& values,
                        bool is_compensated, py::handle threads) {
  const RowBlock row_block = make_row_block(rows);
  require(!codes.empty() && codes.size() == values.size(),
          "codes and values must have one array per effect.");
  std::vector<py::array> owners;
  std::vector<EffectValues> effects;
  for (std::size_t e = 0; e < codes.size(); ++e) {
    const auto code_array = py::cast<CastInt32Array>(codes[e]);
    const auto value_array = py::cast<Float64Array>(values[e]);
    require(code_array.size() == row_block.rows && value_array.ndim() == 2 &&
                value_array.shape(0) > 0 && value_array.shape(1) == row_block.width(),
            "codes must have shape (rows,), and values (levels, columns).");
    effects.push_back({code_array.data(), value_array.data(), value_array.shape(0)});
    owners.insert(owners.end(), {code_array, value_array});
  }
  ColumnMajorArray high({row_block.rows, row_block.width()});
  ColumnMajorArray low({is_compensated ? row_block.rows : 0, row_block.width()});
  double* const high_data = high.mutable_data();
  double* const low_data = is_compensated ? low.mutable_data() : nullptr;
  const Context context = make_context(threads);
  without_gil([&] { subtract_effects(row_block, effects, high_data, low_data, context); });
  return py::make_tuple(high, low);
}

CastInt32Array call_components(const CastInt32Array& left, const CastInt32Array& right,
                               Index left_count, Index right_count) {
  require(left.size() == right.size() && left_count >= 0 && right_count >= 0,
          "left and right must have the same length, and the counts must not be negative.");
  CastInt32Array labels(left_count + right_count);
  const std::span output(labels.mutable_data(), labels.size());
  const bool is_valid = without_gil([&] {
    return label_components(std::span(left.data(), left.size()),
                            std::span(right.data(), right.size()), left_count, output);
  });
  require(is_valid, "Each code must be from 0 to its level count - 1.");
  return labels;
}

py::tuple call_group_cells(const CastInt32Array& group_codes, Index group_count,
                           const py::sequence& codes, const py::sequence& tables,
                           py::handle optional_weights) {
  const Index cell_count = group_codes.size();
  const bool is_weighted = !optional_weights.is_none();
  const auto weights = is_weighted ? py::cast<Float64Array>(optional_weights) : Float64Array();
  require(group_count >= 0 && codes.size() == tables.size() &&
              (!is_weighted || weights.size() == cell_count),
          "level_by_code must have one array per effect, and weights one value per cell.");
  std::vector<py::array> owners;
  std::vector<EffectCodes> effects;
  for (std::size_t e = 0; e < codes.size(); ++e) {
    const auto code_array = py::cast<CastInt32Array>(codes[e]);
    const auto table = py::cast<CastInt32Array>(tables[e]);
    require(code_array.size() == cell_count, "codes must have one value per cell.");
    effects.push_back({code_array.data(), std::span(table.data(), table.size())});
    owners.insert(owners.end(), {code_array, table});
  }
  Int64Array offsets(group_count + 1);
  CastInt32Array levels({cell_count, static_cast<Index>(effects.size())});
  Float64Array sorted_weights(weights.size());
  const std::span offset_data(offsets.mutable_data(), offsets.size());
  std::int32_t* const level_data = levels.mutable_data();
  double* const weight_data = sorted_weights.mutable_data();
  const bool is_valid = without_gil([&] {
    return group_cells(std::span(group_codes.data(), cell_count), effects,
                       is_weighted ? weights.data() : nullptr, offset_data, level_data,
                       weight_data);
  });
  require(is_valid, "Each code must be from 0 to its level count - 1.");
  return py::make_tuple(offsets, levels, is_weighted ? py::object(sorted_weights) : py::none());
}

py::tuple call_apply_schur(py::handle groups, const Float64Array& values, py::handle optional_sums,
                           py::handle threads) {
  const py::object owner = get_group_arrays(groups);
  const auto& arrays = owner.cast<const GroupArrays&>();
  const CellGroups& view = arrays.view;
  require(values.ndim() == 2 && values.shape(0) == view.level_count,
          "values must have one row per level.");
  const Index width = values.shape(1);
  const bool has_sums = !optional_sums.is_none();
  const auto sums = has_sums ? py::cast<Float64Array>(optional_sums) : Float64Array();
  require(!has_sums || has_shape(sums, view.group_count, width),
          "group_sums must have one row per group, and the columns of values.");
  Float64Array products({view.level_count, width});
  Float64Array group_values({has_sums ? view.group_count : 0, width});
  const SchurOperands operands{values.data(),
                               products.mutable_data(),
                               has_sums ? sums.data() : nullptr,
                               group_values.mutable_data(),
                               width,
                               width};
  const Context context = make_context(threads);
  without_gil([&] { apply_schur(view, operands, context); });
  return py::make_tuple(products, group_values);
}

Float64Array call_schur_matrix(py::handle groups, py::handle threads) {
  const py::object owner = get_group_arrays(groups);
  const auto& arrays = owner.cast<const GroupArrays&>();
  Float64Array matrix({arrays.view.level_count, arrays.view.level_count});
  double* const data = matrix.mutable_data();
  const Context context = make_context(threads);
  without_gil([&] { compute_schur_matrix(arrays.view, data, context); });
  return matrix;
}

py::tuple call_factorize(py::handle groups) {
  const py::object owner = get_group_arrays(groups);
  const auto& arrays = owner.cast<const GroupArrays&>();
  require(arrays.view.effect_count == 1, "groups must have one effect.");
  const LaplacianFactor factor = without_gil([&] { return factorize_laplacian(arrays.view); });
  return py::make_tuple(to_python(factor.offsets), to_python(factor.neighbors),
                        to_python(factor.multipliers), to_python(factor.inverse_pivots));
}

Float64Array call_solve(py::handle factor, const Float64Array& right_hand_side) {
  const auto inverse_pivots = py::cast<Float64Array>(factor.attr("inverse_pivots"));
  const Index size = inverse_pivots.size();
  const GroupArrays arrays(
      py::cast<Int64Array>(factor.attr("offsets")),
      py::cast<CastInt32Array>(factor.attr("neighbors").attr("reshape")(-1, 1)),
      py::cast<Float64Array>(factor.attr("multipliers")), size);
  require(arrays.view.group_count == size && right_hand_side.ndim() == 2 &&
              right_hand_side.shape(0) == size,
          "factor and right_hand_side must have one row per level.");
  const Index width = right_hand_side.shape(1);
  Float64Array values({size, width}, right_hand_side.data());
  double* const data = values.mutable_data();
  without_gil([&] { solve_laplacian(arrays.view, inverse_pivots.data(), width, data); });
  return values;
}

void bind_effects(py::module_& module) {
  const py::class_<GroupArrays> group_arrays(module, "GroupArrays");
  module.def("subtract_effects", &call_subtract);
  module.def("label_components", &call_components);
  module.def("group_cells", &call_group_cells);
  module.def("apply_schur", &call_apply_schur);
  module.def("compute_schur_matrix", &call_schur_matrix);
  module.def("factorize_laplacian", &call_factorize);
  module.def("solve_laplacian", &call_solve);
}

const Submodule effects_submodule("effects", bind_effects);

}  // namespace
}  // namespace gramfit::bindings
