#include <limits>
#include <vector>

#include "convert.hpp"
#include "core/level_passes.hpp"

namespace gramfit::bindings {
namespace {

using Int32Array = py::array_t<std::int32_t, py::array::c_style>;

constexpr Index kMaxCount = std::numeric_limits<std::int32_t>::max();
constexpr Index kItemSize = sizeof(double);

// The result is a view of the arrays in `source`, a gramfit.core.level_codes.LevelCodes.
levels::LevelCodes read_codes(py::handle source, Index rows) {
  const auto fields = source.cast<py::tuple>();
  require(py::isinstance<py::array>(fields[0]), "codes must be an array.");
  const auto array = fields[0].cast<py::array>();
  require(array.ndim() == 1 && array.shape(0) == rows && array.dtype().kind() == 'i' &&
              array.dtype().byteorder() != '>' && is_aligned(array),
          "codes must be an aligned array of signed integers, with one for each row.");
  levels::LevelCodes codes{static_cast<const char*>(array.data()),
                           array.strides(0),
                           array.itemsize(),
                           fields[1].cast<Index>(),
                           nullptr,
                           0};
  require(codes.level_count >= 0 && codes.level_count < kMaxCount,
          "level_count must be in [0, 2**31 - 1).");
  if (!fields[2].is_none()) {
    require(py::isinstance<Int32Array>(fields[2]), "level_by_code must be contiguous int32.");
    const auto lookup = fields[2].cast<Int32Array>();
    codes.level_by_code = lookup.data();
    codes.code_count = lookup.size();
  }
  return codes;
}

std::vector<levels::LevelCodes> read_code_columns(const py::list& sources, Index rows) {
  std::vector<levels::LevelCodes> codes;
  for (const py::handle source : sources) codes.push_back(read_codes(source, rows));
  return codes;
}

// Returns (high words, low words or None, row counts) for each grouping.
py::list call_level_sums(py::handle rows, py::handle column_transform, const py::list& code_columns,
                         const py::list& sources, bool double_double, py::handle threads) {
  const RowBlock row_block = make_row_block(rows);
  const ColumnTransform transform = read_transform(column_transform);
  require(row_block.variable_count == transform.variable_count() &&
              row_block.target_count() == transform.target_count(),
          "row_block and transform must have the same variable and target counts.");
  const auto codes = read_code_columns(code_columns, row_block.rows);
  std::vector<std::vector<Index>> columns(sources.size());
  std::vector<levels::Grouping> groupings;
  for (std::size_t g = 0; g < sources.size(); ++g) {
    const auto fields = sources[g].cast<py::tuple>();
    Index cell_count = 1;
    for (const py::handle item : fields[0]) {
      const Index column = columns[g].emplace_back(item.cast<Index>());
      require(column >= 0 && column < std::ssize(codes), "A grouping's column is out of range.");
      cell_count *= codes[column].level_count;
      require(cell_count < kMaxCount, "A grouping must have fewer than 2**31 - 1 cells.");
    }
    const auto width = fields[1].cast<Index>();
    require(!columns[g].empty() && width >= 1 &&
                width <= transform.design_column_count() + transform.target_count(),
            "A grouping needs a column, and a width within the design columns and targets.");
    groupings.push_back({columns[g].data(), std::ssize(columns[g]), cell_count, width, 0});
  }
  const Context context = make_context(threads);
  levels::LevelSums sums = without_gil([&] {
    return compute_level_sums(row_block, transform, codes, groupings, double_double, context);
  });
  const py::capsule owner(sums.storage.release(),
                          [](void* storage) { delete[] static_cast<double*>(storage); });
  py::list results;
  for (std::size_t g = 0; g < groupings.size(); ++g) {
    const levels::Grouping& grouping = groupings[g];
    const auto make_words = [&](Index offset) {
      const Index row_bytes = (double_double ? 2 : 1) * grouping.stride * kItemSize;
      return py::array_t<double>({grouping.cell_count, grouping.width}, {row_bytes, kItemSize},
                                 sums.tables[g].recent + offset, owner);
    };
    results.append(py::make_tuple(
        make_words(0), double_double ? py::object(make_words(grouping.stride)) : py::none(),
        py::array_t<Index>(grouping.cell_count, sums.tables[g].row_counts, owner)));
  }
  return results;
}

py::tuple call_encode_pairs(py::handle first, py::handle second, Index rows) {
  require(rows < kMaxCount, "encode_pairs takes fewer than 2**31 - 1 rows.");
  const levels::LevelCodes first_codes = read_codes(first, rows);
  const levels::LevelCodes second_codes = read_codes(second, rows);
  Int32Array codes(rows);
  std::int32_t* const data = codes.mutable_data();
  const auto pairs =
      without_gil([&] { return encode_pairs(first_codes, second_codes, rows, data); });
  return py::make_tuple(to_python(pairs.first), to_python(pairs.second), codes);
}

void call_add_level_values(py::array out, const py::list& code_columns, const py::list& tables,
                           py::handle threads) {
  require(py::isinstance<py::array_t<double>>(out) && out.ndim() == 2 && is_aligned(out),
          "out must be an aligned 2-D float64 array.");
  const levels::StridedMatrix matrix{static_cast<double*>(out.mutable_data()), out.shape(0),
                                     out.shape(1), out.strides(0) / kItemSize,
                                     out.strides(1) / kItemSize};
  const auto codes = read_code_columns(code_columns, matrix.rows);
  require(tables.size() == codes.size(), "values and codes must have the same length.");
  std::vector<Float64Array> owners;
  std::vector<const double*> values;
  for (std::size_t j = 0; j < codes.size(); ++j) {
    const Float64Array& table = owners.emplace_back(tables[j].cast<Float64Array>());
    require(table.ndim() == 2 && table.shape(0) == codes[j].level_count &&
                table.shape(1) == matrix.width,
            "Each of values must have the shape (level_count, columns of out).");
    values.push_back(table.data());
  }
  const Context context = make_context(threads);
  without_gil([&] { add_level_values(matrix, codes, values, context); });
}

void bind_levels(py::module_& module) {
  module.def("compute_level_sums", &call_level_sums);
  module.def("encode_pairs", &call_encode_pairs);
  module.def("add_level_values", &call_add_level_values);
}

const Submodule levels_submodule("levels", bind_levels);

}  // namespace
}  // namespace gramfit::bindings
