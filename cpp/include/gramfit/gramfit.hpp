/// gramfit: fast, accurate linear regression.
///
/// Every function is thread-safe, prints nothing, never modifies its input, and throws
/// std::invalid_argument for invalid input.
#pragma once

#include <gramfit/descent.hpp>
#include <gramfit/fit.hpp>
#include <gramfit/moments.hpp>
#include <gramfit/objective.hpp>
#include <gramfit/options.hpp>
#include <gramfit/view.hpp>
