#include "core/polynomial_terms.hpp"

#include <iomanip>
#include <map>
#include <sstream>
#include <stdexcept>

namespace gramfit::detail {

PolynomialTerms::PolynomialTerms(Index variable_count, int degree, bool interactions)
    : variable_count_(variable_count),
      degree_(degree),
      interactions_(interactions),
      design_column_count_(1 + variable_count) {
  if (degree == 1) return;
  double count = static_cast<double>(variable_count) * degree;
  if (interactions) {
    count = 1;
    for (int d = 1; d <= degree; ++d) count = count * static_cast<double>(variable_count + d) / d;
    count -= 1;
  }
  check_count(count);
  tables_ = build_tables();
  design_column_count_ = static_cast<Index>(tables_->parent.size());
}

void PolynomialTerms::check_size() const {
  check_count(static_cast<double>(design_column_count_ - 1));
}

void PolynomialTerms::check_count(double count) const {
  if (count <= kMaxTerms) return;
  std::ostringstream message;
  message << "degree=" << degree_ << " on " << variable_count_ << " columns gives "
          << std::setprecision(15) << count << " terms, and the limit is " << kMaxTerms << ".";
  throw std::invalid_argument(message.str());
}

std::shared_ptr<const PolynomialTerms::Tables> PolynomialTerms::build_tables() const {
  auto tables = std::make_shared<Tables>();
  auto& [parent, factor, derivatives] = *tables;
  parent = factor = {0};
  derivatives.resize(variable_count_);
  // The products of design column i with variables factor[i], factor[i] + 1, ... are consecutive.
  std::vector<Index> first_multiple;
  for (int degree = 1; degree <= degree_; ++degree) {
    const auto parent_count = static_cast<Index>(parent.size());
    for (auto i = static_cast<Index>(first_multiple.size()); i < parent_count; ++i) {
      first_multiple.push_back(static_cast<Index>(parent.size()));
      const Index stop = interactions_ || i == 0 ? variable_count_ : factor[i] + 1;
      for (Index variable = factor[i]; variable < stop; ++variable) {
        parent.push_back(i);
        factor.push_back(variable);
      }
    }
  }
  std::vector<Index> factors;  // from the last to the first
  for (Index upper = 1; upper < static_cast<Index>(parent.size()); ++upper) {
    factors.clear();
    for (Index i = upper; i > 0; i = parent[i]) factors.push_back(factor[i]);
    for (std::size_t skipped = 0; skipped < factors.size(); ++skipped) {
      std::vector<Derivative>& variable_derivatives = derivatives[factors[skipped]];
      if (!variable_derivatives.empty() && variable_derivatives.back().upper == upper) {
        ++variable_derivatives.back().power;
        continue;
      }
      Index lower = 0;
      for (std::size_t k = factors.size(); k-- > 0;) {
        if (k != skipped) lower = first_multiple[lower] + factors[k] - factor[lower];
      }
      variable_derivatives.push_back({upper, lower, 1});
    }
  }
  return tables;
}

std::string PolynomialTerms::name(Index design_column) const {
  std::map<Index, int> powers;
  for (Index i = design_column; i > 0; i = parent(i)) ++powers[factor(i)];
  std::string text;
  for (const auto& [variable, power] : powers) {
    text += (text.empty() ? "x" : "*x") + std::to_string(variable);
    if (power > 1) text.append("^").append(std::to_string(power));
  }
  return text;
}

}  // namespace gramfit::detail
