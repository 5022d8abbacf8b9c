#include "api/r_squared.hpp"

#include <variant>

namespace gramfit::detail {
namespace {

// The terms span a constant if an intercept makes one more of them redundant.
template <class Scalar>
bool spans_constant(const MomentMatrix<Scalar>& moments, const Solution& exact, const Model& model,
                    const Context& context, const SolveModel& solve_model) {
  const Model with_intercept{.intercept = true, .ridge = 0, .share = false};
  const Model without_intercept{.intercept = false, .ridge = 0, .share = false};
  // Full rank needs no second pass over the rows.
  const auto from_moments = solve(moments, with_intercept, context);
  if (from_moments && from_moments->redundant.empty()) return false;
  const std::size_t redundant_count =
      model.ridge == 0 ? exact.redundant.size() : solve_model(without_intercept).redundant.size();
  return solve_model(with_intercept).redundant.size() > redundant_count;
}

}  // namespace

void center_r2(std::vector<FitMetrics>& metrics, const Solution& exact, const Model& model,
               const Context& context, const SolveModel& solve_model) {
  if (model.intercept) return;
  const auto update_metrics = [&](const auto& moments) {
    if (!spans_constant(moments, exact, model, context, solve_model)) return;
    const ColumnTransform& transform = moments.transform;
    for (Index t = 0; t < moments.target_count(); ++t) {
      const int exponent = transform.target_exponent(t) + transform.weight_exponent / 2;
      const double residual = square(scale_by_power_of_two(metrics[t].residual_norm, -exponent));
      const double total = moments.compute_total_squares(t, true);
      metrics[t].r2 = FitMetrics::from_sums(transform, t, moments.weight(), residual, total, 0).r2;
    }
  };
  if (const auto* float64 = std::get_if<Factorization<double>>(&exact.factorization)) {
    update_metrics(float64->moments);
  } else {
    update_metrics(std::get<Factorization<DoubleDouble>>(exact.factorization).moments);
  }
}

}  // namespace gramfit::detail
