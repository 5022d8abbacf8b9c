#pragma once

// The normal equation of a linear model with categorical columns, from sums by level.

#include <optional>
#include <span>

#include "core/level_passes.hpp"
#include "solvers/normal_equation.hpp"

namespace gramfit::detail {

// One dummy for each level from `first_level` on. Every row has a level.
struct DummyColumns {
  levels::LevelCodes codes;
  Index first_level;
  Index numeric_index;  // the number of numeric variables that precede the dummies
};

// Fits the unweighted `numeric` columns and `dummies`, which are in the order of the variables.
// Returns nothing if the moments do not settle the result: if a term may be redundant, or the
// residuals cancel. Throws std::invalid_argument for bad values.
std::optional<Solution> fit_coded_normal_equation(const RowBlock& numeric,
                                                  std::span<const DummyColumns> dummies,
                                                  const Model& model, const Context& context);

}  // namespace gramfit::detail
