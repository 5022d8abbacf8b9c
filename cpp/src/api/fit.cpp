#include <gramfit/fit.hpp>
#include <limits>
#include <stdexcept>

#include "api/input.hpp"
#include "api/result.hpp"

namespace gramfit {

using detail::Index;

std::vector<Fit> detail::FitAccess::make_fits(Solution solution, const Options& options) {
  if (options.redundant == Redundant::raise && !solution.redundant.empty()) {
    throw std::invalid_argument("'" + solution.transform.terms.name(1 + solution.redundant[0]) +
                                "' is redundant: it is a combination of earlier terms.");
  }
  RowPredictor predictor(solution);
  const auto state = std::make_shared<const FitState>(
      FitState{std::move(solution), make_model(options), options.threads, std::move(predictor)});
  const Solution& solved = state->solution;
  const Index terms = solved.theta.rows() - 1;
  std::vector<Fit> fits(solved.theta.cols());
  for (Index t = 0; t < solved.theta.cols(); ++t) {
    Fit& fit = fits[t];
    fit.coef.resize(terms);
    for (Index i = 0; i < terms; ++i) fit.coef[i] = solved.theta(1 + i, t);
    fit.intercept = solved.theta(0, t);
    fit.cost = solved.metrics[t].cost;
    fit.r2 = solved.metrics[t].r2;
    fit.rows = solved.rows;
    fit.rank = terms - static_cast<Index>(solved.redundant.size());
    fit.redundant = solved.redundant;
    const auto residual_df = static_cast<double>(fit.rows - fit.rank - (options.intercept ? 1 : 0));
    fit.residual_sd = residual_df > 0 ? solved.metrics[t].residual_norm / std::sqrt(residual_df)
                                      : std::numeric_limits<double>::quiet_NaN();
    fit.state_ = state;
    fit.target_ = t;
  }
  return fits;
}

std::vector<Fit> detail::FitAccess::solve_fits(const Options& options,
                                               const SolveModel& solve_model) {
  const Model model = make_model(options);
  Solution solution = solve_model(model);
  center_r2(solution.metrics, solution, model, {options.threads, {}}, solve_model);
  return make_fits(std::move(solution), options);
}

std::vector<Fit> fit_targets(const Columns& X, const Columns& Y, const Options& options) {
  const detail::RowBlock row_block = detail::make_row_block(X, Y, options);
  const detail::PolynomialTerms terms(X.cols, options.degree, options.interactions);
  const detail::Context context{options.threads, {}};
  return detail::FitAccess::solve_fits(options, [&](const detail::Model& model) {
    return detail::fit_normal_equation(row_block, terms, model, context);
  });
}

Fit fit(const Columns& X, const Columns& y, const Options& options) {
  detail::require_one_column(y);
  return std::move(fit_targets(X, y, options).front());
}

std::vector<std::string> Fit::names() const {
  const detail::PolynomialTerms& terms = get_state().solution.transform.terms;
  std::vector<std::string> term_names;
  for (Index i = 1; i < terms.design_column_count(); ++i) term_names.push_back(terms.name(i));
  return term_names;
}

}  // namespace gramfit
