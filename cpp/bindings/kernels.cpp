#include "convert.hpp"
#include "core/cholesky.hpp"
#include "core/passes.hpp"
#include "runtime/dispatch.hpp"
#include "runtime/thread_count.hpp"

namespace gramfit::bindings {
namespace {

void require_matching_columns(const RowBlock& row_block, const ColumnTransform& transform) {
  require(row_block.variable_count == transform.variable_count() &&
              row_block.target_count() == transform.target_count(),
          "row_block and transform must have the same variable and target counts.");
}

Matrix<double> read_coefficients(py::handle array, const ColumnTransform& transform) {
  Matrix<double> coefficients = read_matrix<double>(array);
  require_shape("coefficients", coefficients, transform.design_column_count(),
                transform.target_count());
  return coefficients;
}

template <class Scalar>
py::tuple call_moments(const RowBlock& row_block, const ColumnTransform& transform,
                       const Context& context) {
  require_matching_columns(row_block, transform);
  auto sums =
      without_gil([&] { return compute_moment_matrix<Scalar>(row_block, transform, context); });
  return py::make_tuple(to_python(std::move(sums.products)), to_python(std::move(sums.squares)),
                        sums.rows, sums.max_weight);
}

py::tuple call_residual_sums(py::handle rows, py::handle column_transform, py::handle array,
                             bool with_gradient, py::handle threads) {
  const RowBlock row_block = make_row_block(rows);
  const ColumnTransform transform = read_transform(column_transform);
  require_matching_columns(row_block, transform);
  const Matrix<double> coefficients = read_coefficients(array, transform);
  const Context context = make_context(threads);
  auto sums = without_gil([&] {
    return compute_residual_sums(row_block, transform, coefficients, with_gradient, context);
  });
  return py::make_tuple(to_python(sums.squares), to_python(std::move(sums.gradient)), sums.weight);
}

// A model that is converted from Python once, for any number of predictions.
struct Predictor {
  ColumnTransform transform;
  Matrix<double> coefficients;

  // Returns values of shape (targets, rows), or (rows,) if `flatten`, and whether all are finite.
  [[nodiscard]] std::pair<py::array, bool> predict(const RowBlock& row_block, bool flatten,
                                                   py::handle threads) const {
    require(row_block.variable_count == transform.variable_count(),
            "row_block and transform must have the same variable count.");
    auto out = flatten ? Float64Array(row_block.rows)
                       : Float64Array({transform.target_count(), row_block.rows});
    double* const data = out.mutable_data();
    const Context context = make_context(threads);
    const bool is_finite = without_gil([&] {
      return write_predictions(row_block, transform, coefficients, data, 1, row_block.rows,
                               context);
    });
    return {std::move(out), is_finite};
  }

  // Returns None unless X is an array that can be read in place and all predictions are finite.
  [[nodiscard]] py::object predict_array(py::handle X, bool flatten, py::handle threads) const {
    RowBlock row_block;
    if (!append_array(row_block, X) || row_block.width() != transform.variable_count()) {
      return py::none();
    }
    row_block.variable_count = row_block.width();
    auto [values, is_finite] =
        predict(row_block, flatten && transform.target_count() == 1, threads);
    return is_finite ? py::object(std::move(values)) : py::none();
  }
};

template <class Scalar>
py::object call_cholesky(py::handle gram, py::handle pivot_tolerance, py::handle threads) {
  const auto matrix = read_matrix<Scalar>(gram);
  const std::vector<double> tolerance = read_vector(pivot_tolerance);
  const Context context = make_context(threads);
  require_shape("gram", matrix, std::ssize(tolerance), std::ssize(tolerance));
  return to_python(without_gil([&] { return factorize_cholesky(matrix, tolerance, context); }));
}

template <class Scalar>
py::object call_triangular(py::handle cholesky_factor, py::handle right_hand_side,
                           bool transposed) {
  const auto upper = read_matrix<Scalar>(cholesky_factor);
  auto columns = read_matrix<Scalar>(right_hand_side);
  const Context context = make_context(py::int_(1));
  require_shape("cholesky_factor", upper, columns.rows(), columns.rows());
  return to_python(without_gil(
      [&] { return solve_triangular(upper, std::move(columns), transposed, context); }));
}

void bind_kernels(py::module_& module) {
  module.def("compute_moments",
             [](py::handle rows, py::handle transform, bool double_double, py::handle threads) {
               const auto call = double_double ? call_moments<DoubleDouble> : call_moments<double>;
               return call(make_row_block(rows), read_transform(transform), make_context(threads));
             });
  module.def("compute_residual_sums", &call_residual_sums);
  py::class_<Predictor>(module, "Predictor")
      .def(py::init([](py::handle column_transform, py::handle array) {
        const ColumnTransform transform = read_transform(column_transform);
        return Predictor{transform, read_coefficients(array, transform)};
      }))
      .def("predict_block",
           [](const Predictor& predictor, py::handle rows, py::handle threads) {
             return predictor.predict(make_row_block(rows), false, threads);
           })
      .def("predict_array", &Predictor::predict_array);
  module.def("compute_column_range", [](py::handle rows, py::handle threads) {
    const RowBlock row_block = make_row_block(rows);
    const Context context = make_context(threads);
    const ColumnRange range =
        without_gil([&] { return compute_column_ranges(row_block, context); });
    return py::make_tuple(to_python(range.minimum), to_python(range.maximum));
  });
  module.def("factorize_cholesky", [](py::handle gram, py::handle tolerance, py::handle threads) {
    const auto call = is_double_double(gram) ? call_cholesky<DoubleDouble> : call_cholesky<double>;
    return call(gram, tolerance, threads);
  });
  module.def("solve_triangular", [](py::handle upper, py::handle right_hand_side, bool transposed) {
    const auto call =
        is_double_double(upper) ? call_triangular<DoubleDouble> : call_triangular<double>;
    return call(upper, right_hand_side, transposed);
  });
  module.def("get_default_thread_count", &get_default_thread_count);
  module.def("read_cpu_quota", &read_cpu_quota);
  module.def("get_instruction_set", [] { return get_isa_name(get_active_isa()); });
  module.def("set_instruction_set", &set_active_isa);
  module.def("list_instruction_sets", [] {
    py::list names;
    for (const Isa isa : list_available_isas()) names.append(get_isa_name(isa));
    return names;
  });
}

const Submodule kernels_submodule("kernels", bind_kernels);

}  // namespace
}  // namespace gramfit::bindings
