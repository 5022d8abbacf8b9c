#pragma once

#include <gramfit/fit.hpp>
#include <vector>

#include "api/r_squared.hpp"
#include "api/row_predictor.hpp"

namespace gramfit::detail {

// The state that the fits of all targets share.
struct FitState {
  Solution solution;
  Model model;
  int threads;
  RowPredictor predictor;
};

struct FitAccess {
  // Returns one Fit per target. Throws for a redundant term under Redundant::raise.
  static std::vector<Fit> make_fits(Solution solution, const Options& options);

  // Solves the model of `options` with `solve_model`, and returns one Fit per target.
  static std::vector<Fit> solve_fits(const Options& options, const SolveModel& solve_model);
};

}  // namespace gramfit::detail
