#include <memory>
#include <stdexcept>

#include "convert.hpp"
#include "core/accumulation.hpp"
#include "kernels/prefetcher.hpp"
#include "solvers/coded_normal_equation.hpp"
#include "solvers/normal_equation.hpp"
#include "solvers/objective.hpp"

namespace gramfit::bindings {

py::object to_python(Solution solution) {
  auto pointer = std::make_unique<Solution>(std::move(solution));
  py::capsule owner(pointer.get(), [](void* data) { delete static_cast<Solution*>(data); });
  [[maybe_unused]] const Solution* owned = pointer.release();
  return py::object(std::move(owner));
}

namespace {

// The fields of FitOptions that the normal equation reads.
struct Settings {
  Model model;
  int degree;
  bool interactions;
  py::object threads;

  explicit Settings(const py::tuple& values)
      : model{values[0].cast<bool>(), values[1].cast<double>(), values[2].cast<bool>()},
        degree(values[3].cast<int>()),
        interactions(values[4].cast<bool>()),
        threads(values[5]) {}
};

py::tuple get_transform_fields(const ColumnTransform& transform) {
  return py::make_tuple(
      to_python(transform.shift),
      to_python(std::vector<Index>(transform.exponent.begin(), transform.exponent.end())),
      transform.weight_exponent);
}

Solution fit_rows(const RowBlock& row_block, const Settings& settings) {
  const PolynomialTerms terms(row_block.variable_count, settings.degree, settings.interactions);
  const Context context = make_context(settings.threads);
  return without_gil(
      [&] { return fit_normal_equation(row_block, terms, settings.model, context); });
}

std::optional<RowBlock> read_arrays(py::handle X, py::handle y, py::handle weights) {
  RowBlock row_block;
  if (!append_array(row_block, X) || row_block.width() == 0) return std::nullopt;
  row_block.variable_count = row_block.width();
  if (!append_array(row_block, y) || row_block.target_count() == 0 ||
      !set_weights(row_block, weights)) {
    return std::nullopt;
  }
  return row_block;
}

// Returns None if `solve` returns nothing, or finds an invalid value: Python then writes the
// message.
template <class Solve>
py::object try_fit(Solve solve) {
  try {
    std::optional<Solution> result = solve();
    if (!result) return py::none();
    py::object handle = to_python(*std::move(result));
    const auto& solution = *py::reinterpret_borrow<py::capsule>(handle).get_pointer<Solution>();
    return py::make_tuple(make_view(solution.theta, handle), !solution.redundant.empty(), handle);
  } catch (const std::invalid_argument&) {
    return py::none();
  }
}

// None for anything but valid arrays that can be read in place.
py::object fit_arrays(py::handle X, py::handle y, py::handle weights, const py::tuple& settings) {
  const std::optional<RowBlock> row_block = read_arrays(X, y, weights);
  if (!row_block) return py::none();
  return try_fit([&] { return fit_rows(*row_block, Settings(settings)); });
}

// Returns a view of `column`, a gramfit.kernels.compiled_protocol.DummyColumns.
DummyColumns read_dummies(const py::tuple& column, Index row_count, Index numeric_index) {
  using Codes = py::array_t<std::int32_t, py::array::c_style>;
  require(py::isinstance<Codes>(column[0]), "codes must be a contiguous int32 array.");
  const auto codes = column[0].cast<Codes>();
  const Index first_level = column[1].cast<Index>(), level_count = column[2].cast<Index>();
  require(codes.size() == row_count && 0 <= first_level && first_level <= level_count,
          "codes must have one entry for each row, and first_level must be in [0, level_count].");
  constexpr Index kSize = sizeof(std::int32_t);
  const auto* data = reinterpret_cast<const char*>(codes.data());
  return {{data, kSize, kSize, level_count, nullptr, 0}, first_level, numeric_index};
}

// Marks the columns that are adjacent in memory, as those of a row-major frame are.
void mark_adjacent_columns(std::vector<Column>& columns) {
  for (Index j = std::ssize(columns) - 2; j >= 0; --j) {
    Column& column = columns[j];
    const Column& next = columns[j + 1];
    if (column.type == next.type && !is_integer(next.type) && column.stride == next.stride &&
        column.data + get_item_size(next.type) == next.data) {
      column.run = next.run + 1;
    }
  }
}

py::object fit_columns(const py::list& columns, const py::array& y, py::handle weights,
                       const py::tuple& values) {
  RowBlock row_block;
  row_block.columns.reserve(columns.size() + 4);
  std::vector<DummyColumns> dummies;
  for (const py::handle column : columns) {
    if (py::isinstance<py::tuple>(column)) {
      dummies.push_back(read_dummies(column.cast<py::tuple>(), y.shape(0), row_block.width()));
    } else if (!append_array(row_block, column)) {
      return py::none();
    }
  }
  mark_adjacent_columns(row_block.columns);
  row_block.variable_count = row_block.width();
  if (!append_array(row_block, y) || !set_weights(row_block, weights)) return py::none();
  const Settings settings(values);
  if (dummies.empty()) return try_fit([&] { return fit_rows(row_block, settings); });
  if (row_block.weights || settings.degree > 1) return py::none();
  const Context context = make_context(settings.threads);
  return try_fit([&] {
    return without_gil(
        [&] { return fit_coded_normal_equation(row_block, dummies, settings.model, context); });
  });
}

// Returns None for the same inputs as fit_arrays.
py::object compute_array_objective(py::handle X, py::handle y, py::handle weights, py::handle theta,
                                   bool with_gradient, const py::tuple& values) {
  const std::optional<RowBlock> row_block = read_arrays(X, y, weights);
  if (!row_block || row_block->target_count() != 1 || row_block->rows == 0) return py::none();
  const Settings settings(values);
  const std::vector<double> coefficients = read_vector(theta);
  const Context context = make_context(settings.threads);
  try {
    const PolynomialTerms terms(row_block->variable_count, settings.degree, settings.interactions);
    const CostAndGradient result = without_gil([&] {
      return objective(*row_block, terms, settings.model, coefficients, with_gradient, context);
    });
    return py::make_tuple(result.cost, to_python(result.gradient));
  } catch (const std::invalid_argument&) {
    return py::none();
  }
}

template <class Scalar>
py::object compute_centered_moments(const RowBlock& row_block, const PolynomialTerms& terms,
                                    const Context& context) {
  auto sums = without_gil([&] { return accumulate_moments<Scalar>(row_block, terms, context); });
  if (!sums) return py::none();
  return py::make_tuple(get_transform_fields(sums->transform), to_python(std::move(sums->products)),
                        to_python(std::move(sums->squares)), sums->rows, sums->max_weight,
                        sums->log_weights);
}

template <class Scalar>
py::object solve_moments(py::handle sums, const Settings& settings) {
  MomentMatrix<Scalar> moments = read_moments<Scalar>(sums);
  const Context context = make_context(settings.threads);
  auto solution = without_gil([&] { return solve(std::move(moments), settings.model, context); });
  return solution ? to_python(*std::move(solution)) : py::none();
}

template <class Scalar>
py::object get_factorization_fields(const Factorization<Scalar>& factorization, py::handle owner) {
  const MomentMatrix<Scalar>& moments = factorization.moments;
  return py::make_tuple(make_view(moments.products, owner), make_view(moments.squares, owner),
                        moments.max_weight, to_python(moments.storage_epsilon), moments.log_weights,
                        make_view(factorization.upper, owner), factorization.is_shifted);
}

py::dict get_fields(const py::capsule& handle) {
  const auto& solution = *handle.get_pointer<Solution>();
  const ColumnTransform& transform = solution.transform;
  const auto metrics =
      Matrix<double>::generate(3, transform.target_count(), [&](Index kind, Index t) {
        const FitMetrics& entry = solution.metrics[t];
        return kind == 0 ? entry.cost : kind == 1 ? entry.r2 : entry.residual_norm;
      });
  py::object factorization = py::none();
  if (const auto* in_float64 = std::get_if<1>(&solution.factorization))
    factorization = get_factorization_fields(*in_float64, handle);
  if (const auto* in_double_double = std::get_if<2>(&solution.factorization))
    factorization = get_factorization_fields(*in_double_double, handle);
  using namespace py::literals;
  return py::dict(
      "theta"_a = make_view(solution.theta, handle),
      "transformed_coefficients"_a = make_view(solution.transformed_coefficients, handle),
      "terms"_a = py::make_tuple(transform.variable_count(), transform.terms.degree(),
                                 transform.terms.interactions()),
      "transform"_a = get_transform_fields(transform), "metrics"_a = to_python(metrics),
      "n_rows"_a = solution.rows, "redundant"_a = to_python(solution.redundant),
      "null_vectors"_a = make_view(solution.null_vectors, handle),
      "factorization"_a = factorization);
}

void bind_solvers(py::module_& module) {
  module.def("fit_arrays", &fit_arrays);
  module.def("fit_columns", &fit_columns);
  module.def("compute_array_objective", &compute_array_objective);
  module.def("accumulate_moments", [](py::handle rows, py::handle terms, bool uses_double_double,
                                      py::handle threads) {
    return (uses_double_double ? compute_centered_moments<DoubleDouble>
                               : compute_centered_moments<double>)(make_row_block(rows),
                                                                   read_terms(terms),
                                                                   make_context(threads));
  });
  module.def("fit_normal_equation",
             [](py::handle rows, py::handle storage_epsilon, const py::tuple& settings) {
               RowBlock row_block = make_row_block(rows);
               row_block.declared_epsilon = read_vector(storage_epsilon);
               return to_python(fit_rows(row_block, Settings(settings)));
             });
  module.def("solve_moments", [](py::handle moments, const py::tuple& settings) {
    const bool uses_double_double = is_double_double(moments.attr("products"));
    return (uses_double_double ? solve_moments<DoubleDouble>
                               : solve_moments<double>)(moments, Settings(settings));
  });
  module.def("get_fields", &get_fields);
}

const Submodule solvers_submodule("solvers", bind_solvers);

}  // namespace
}  // namespace gramfit::bindings
