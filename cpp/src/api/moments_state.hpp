#pragma once

#include <gramfit/moments.hpp>
#include <optional>
#include <string>

#include "core/witness.hpp"

namespace gramfit {

// Always double-double: later rows may require it, and earlier rows cannot be read again.
// moments_bytes.cpp must serialize every field.
struct Moments::State {
  detail::PolynomialTerms terms;
  detail::Index target_count;
  std::optional<detail::MomentMatrix<detail::DoubleDouble>> sums;
  std::optional<detail::WitnessRows> witness{};

  // Two states can be added if and only if their descriptions are equal.
  [[nodiscard]] std::string describe() const {
    const bool has_only_powers = terms.degree() > 1 && !terms.interactions();
    return std::to_string(terms.variable_count()) + " columns at degree " +
           std::to_string(terms.degree()) + (has_only_powers ? " without interactions" : "") +
           " and " + std::to_string(target_count) + " targets";
  }
};

}  // namespace gramfit
