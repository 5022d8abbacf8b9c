#pragma once

#include <functional>
#include <vector>

#include "solvers/normal_equation.hpp"

namespace gramfit::detail {

// Solves the same data under another model.
using SolveModel = std::function<Solution(const Model&)>;

// Centers the R² in `metrics` if `model` has no intercept but the terms span a constant. `exact` is
// the solution of `model` by the normal equation.
void center_r2(std::vector<FitMetrics>& metrics, const Solution& exact, const Model& model,
               const Context& context, const SolveModel& solve_model);

}  // namespace gramfit::detail
