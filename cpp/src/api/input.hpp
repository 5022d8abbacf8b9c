#pragma once

// Converts public types to internal ones, with every check that needs no pass over the rows.

#include <gramfit/options.hpp>
#include <sstream>
#include <stdexcept>

#include "solvers/normal_equation.hpp"

namespace gramfit::detail {

template <class... Parts>
[[noreturn]] void throw_invalid_argument(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

void validate_options(const Options& options);
Model make_model(const Options& options);

// Returns a block with no targets and no weights.
RowBlock make_row_block(const Columns& X);
RowBlock make_row_block(const Columns& X, const Columns& Y, const Options& options);

// Throws std::invalid_argument if `y` has more than one column.
void require_one_column(const Columns& y);

}  // namespace gramfit::detail
