#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/target.hpp"

namespace gramfit::detail {

constexpr Index kMaxTerms = 10'000;  // one copy of the moments then takes 0.8 GB
constexpr int kMaxDegree = 30;       // higher powers are collinear even in double-double

// The monomials of a model, in the order of scikit-learn's PolynomialFeatures. The design columns
// are the constant, at index 0, and then the terms.
class PolynomialTerms {
 public:
  // For one variable u: d(design column `upper`) / du = power * design column `lower`.
  struct Derivative {
    Index upper;
    Index lower;
    int power;
  };

  // Throws std::invalid_argument for a polynomial of more than kMaxTerms terms.
  explicit PolynomialTerms(Index variable_count, int degree = 1, bool interactions = true);

  [[nodiscard]] Index variable_count() const { return variable_count_; }
  [[nodiscard]] int degree() const { return degree_; }
  [[nodiscard]] bool interactions() const { return interactions_; }
  [[nodiscard]] Index design_column_count() const { return design_column_count_; }

  // Throws std::invalid_argument if the moments are too large to hold.
  void check_size() const;

  // Design column i > 0 is design column parent(i) times variable factor(i).
  [[nodiscard]] Index parent(Index i) const { return tables_ ? tables_->parent[i] : 0; }
  [[nodiscard]] Index factor(Index i) const { return tables_ ? tables_->factor[i] : i - 1; }
  [[nodiscard]] const Index* parents() const { return tables_ ? tables_->parent.data() : nullptr; }
  [[nodiscard]] const Index* factors() const { return tables_ ? tables_->factor.data() : nullptr; }

  // In ascending order of `upper`. Requires degree > 1.
  [[nodiscard]] const std::vector<Derivative>& derivatives(Index variable) const {
    return tables_->derivatives[variable];
  }

  // Such as "x0^2*x1".
  [[nodiscard]] std::string name(Index design_column) const;

 private:
  struct Tables {
    std::vector<Index> parent;
    std::vector<Index> factor;
    std::vector<std::vector<Derivative>> derivatives;
  };

  [[nodiscard]] std::shared_ptr<const Tables> build_tables() const;
  void check_count(double count) const;

  Index variable_count_;
  int degree_;
  bool interactions_;
  Index design_column_count_;
  std::shared_ptr<const Tables> tables_;  // null at degree 1
};

}  // namespace gramfit::detail
