#pragma once

// Batch gradient descent on the moments, with stopping criteria and history.

#include <vector>

#include "solvers/descent_coordinates.hpp"

namespace gramfit::detail {

constexpr Index kMaxHistoryValues = Index{1} << 23;  // 64 MB

struct DescentResult {
  Stop stop = Stop::rule_met;
  bool converged = false;
  double rate = 0;
  double stable_rate = 0;  // set only if stop != Stop::rule_met
  Solution solution;       // without moments or a factor
  History history;         // per step: a cost per target, and theta (design columns x targets)
};

struct DescentProblem {
  const Solution& exact;  // used only to measure the error
  ColumnStatistics statistics;
  ColumnRange column_range;  // of the design columns, for Scaling::range
  Model model;
  Matrix<double> start;  // design columns x targets; replaces settings.start
  Index max_history_values = kMaxHistoryValues;
};

// Reports divergence as Stop::diverged, without throwing.
DescentResult run_gradient_descent(const DescentProblem& problem, const GradientDescent& settings,
                                   const Context& context);

}  // namespace gramfit::detail
