#include <array>

#include "convert.hpp"
#include "solvers/gradient_descent.hpp"

namespace gramfit::bindings {
namespace {

std::optional<double> read_optional(py::handle number) {
  return number.is_none() ? std::nullopt : std::optional(number.cast<double>());
}

GradientDescent read_settings(py::handle settings, py::handle progress) {
  const py::object scaling = settings.attr("scaling");
  GradientDescent result;
  result.learning_rate = read_optional(settings.attr("fixed_rate"));
  if (scaling.is_none()) result.scaling = Scaling::none;
  if (scaling.equal(py::str("range"))) result.scaling = Scaling::range;
  result.max_iter = settings.attr("max_iter").cast<Index>();
  result.tol = read_optional(settings.attr("tol"));
  result.cost_tol = read_optional(settings.attr("cost_tol"));
  if (!progress.is_none()) {
    result.progress = [progress](Index steps) {
      const py::gil_scoped_acquire held;
      progress(steps);
    };
  }
  return result;
}

// Reads the fields of a Solution that gradient descent uses.
Solution read_solution(py::handle solution) {
  Solution result;
  result.theta = read_matrix<double>(solution.attr("theta"));
  result.transform = read_transform(solution.attr("transform"));
  result.transformed_coefficients = read_matrix<double>(solution.attr("transformed_coefficients"));
  for (const double norm : read_vector(solution.attr("metrics").attr("residual_norm"))) {
    result.metrics.push_back({0.0, 0.0, norm});
  }
  for (const py::handle term : solution.attr("redundant")) {
    result.redundant.push_back(term.cast<Index>());
  }
  if (!result.redundant.empty())
    result.null_vectors = read_matrix<double>(solution.attr("null_vectors"));
  return result;
}

ColumnStatistics compute_statistics(py::handle moments, const Solution& exact, const Model& model) {
  if (is_double_double(moments.attr("products"))) {
    return ColumnStatistics::from_moments(read_moments<DoubleDouble>(moments), exact, model);
  }
  return ColumnStatistics::from_moments(read_moments<double>(moments), exact, model);
}

py::tuple run_from_solution(py::handle solution, const py::object& column_range, py::handle options,
                            py::handle settings, py::handle start, Index max_history_values,
                            py::handle progress) {
  const Solution exact = read_solution(solution);
  const Model model{options.attr("intercept").cast<bool>(), options.attr("ridge").cast<double>()};
  DescentProblem problem{exact,
                         compute_statistics(solution.attr("moments"), exact, model),
                         {},
                         model,
                         read_matrix<double>(start),
                         max_history_values};
  if (!column_range.is_none()) {
    problem.column_range = {read_vector(column_range[py::int_(0)]),
                            read_vector(column_range[py::int_(1)])};
  }
  const GradientDescent converted = read_settings(settings, progress);
  const Context context = make_context(options.attr("threads"));
  DescentResult run =
      without_gil([&] { return run_gradient_descent(problem, converted, context); });

  const auto metrics =
      Matrix<double>::generate(3, exact.transform.target_count(), [&](Index kind, Index t) {
        const FitMetrics& metric = run.solution.metrics[t];
        return std::array{metric.cost, metric.r2, metric.residual_norm}[kind];
      });
  return py::make_tuple(static_cast<int>(run.stop), run.converged, run.rate, run.stable_rate,
                        to_python(std::move(run.solution.theta)),
                        to_python(std::move(run.solution.transformed_coefficients)),
                        to_python(metrics), to_python(run.history.cost),
                        to_python(run.history.path), to_python(run.history.steps));
}

void bind_descent(py::module_& module) { module.def("run_gradient_descent", &run_from_solution); }

const Submodule descent_submodule("descent", bind_descent);

}  // namespace
}  // namespace gramfit::bindings
