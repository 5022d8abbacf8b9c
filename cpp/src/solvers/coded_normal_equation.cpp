#include "solvers/coded_normal_equation.hpp"

#include <array>
#include <stdexcept>

#include "core/accumulation.hpp"
#include "solvers/precision.hpp"

namespace gramfit::detail {
namespace {

// The design column of each numeric design column, and of level 0 of each categorical column.
struct DesignIndices {
  std::vector<Index> numeric{0};
  std::vector<Index> level_zero;
  Index count = 1;

  DesignIndices(Index numeric_count, std::span<const DummyColumns> dummies) {
    const auto add_numeric = [&](Index stop) {
      while (std::ssize(numeric) <= stop) numeric.push_back(count++);
    };
    for (const DummyColumns& column : dummies) {
      add_numeric(column.numeric_index);
      level_zero.push_back(count - column.first_level);
      count += column.codes.level_count - column.first_level;
    }
    add_numeric(numeric_count);
  }
};

// Returns `numeric` with rows and columns of zeros for the dummies, which have no shift or scale.
// `panel_columns` has the new index of each design column and target of `numeric`.
template <class Scalar>
MomentMatrix<Scalar> insert_dummies(const MomentMatrix<Scalar>& numeric, Index design_column_count,
                                    const std::vector<Index>& panel_columns) {
  const Index size = design_column_count, target_count = numeric.target_count();
  const PolynomialTerms terms(size - 1);
  terms.check_size();
  MomentMatrix<Scalar> moments{ColumnTransform::make_identity(terms, target_count),
                               Matrix<Scalar>(size, size + target_count),
                               numeric.squares,
                               numeric.rows,
                               numeric.max_weight,
                               std::vector<double>(size - 1)};
  moments.transform.weight_exponent = numeric.transform.weight_exponent;
  for (Index j = 0; j < numeric.transform.columns(); ++j) {
    const Index column = panel_columns[1 + j] - 1;
    moments.transform.shift[column] = numeric.transform.shift[j];
    moments.transform.exponent[column] = numeric.transform.exponent[j];
    if (column < size - 1) moments.storage_epsilon[column] = numeric.storage_epsilon[j];
  }
  for (Index i = 0; i < numeric.products.rows(); ++i) {
    for (Index j = 0; j < numeric.products.cols(); ++j)
      moments.products(panel_columns[i], panel_columns[j]) = numeric.products(i, j);
  }
  return moments;
}

template <class Scalar>
MomentMatrix<Scalar> compute_coded_moments(const RowBlock& row_block,
                                           std::span<const DummyColumns> dummies,
                                           const Context& context) {
  const auto numeric =
      accumulate_moments<Scalar>(row_block, PolynomialTerms(row_block.variable_count), context);
  if (!numeric) throw std::invalid_argument(row_block.get_empty_message());
  const DesignIndices indices(row_block.variable_count, dummies);
  std::vector<Index> panel_columns = indices.numeric;
  for (Index t = 0; t < row_block.target_count(); ++t) panel_columns.push_back(indices.count + t);
  MomentMatrix<Scalar> moments = insert_dummies(*numeric, indices.count, panel_columns);

  // A column paired with itself stands for its sums by level, and any other pair for its counts.
  std::vector<levels::LevelCodes> codes;
  std::vector<std::array<Index, 2>> pairs;
  for (Index i = 0; i < std::ssize(dummies); ++i) {
    codes.push_back(dummies[i].codes);
    for (Index j = i; j < std::ssize(dummies); ++j) pairs.push_back({i, j});
  }
  std::vector<levels::Grouping> groupings;
  for (const std::array<Index, 2>& pair : pairs) {
    const Index count = codes[pair[0]].level_count;
    if (pair[0] == pair[1]) {
      groupings.push_back({pair.data(), 1, count, std::ssize(panel_columns), 0});
    } else {
      groupings.push_back({pair.data(), 2, count * codes[pair[1]].level_count, 1, 0});
    }
  }
  const levels::LevelSums sums = levels::compute_level_sums(
      row_block, numeric->transform, codes, groupings, kIsDoubleDouble<Scalar>, context);

  for (Index g = 0; g < std::ssize(pairs); ++g) {
    const auto [i, j] = pairs[g];
    const Index stride = groupings[g].stride;
    const auto set_product = [&](Index row, Index column, Index cell, Index entry) {
      const double* words = sums.tables[g].recent + entry;
      if constexpr (kIsDoubleDouble<Scalar>) {
        moments.products(row, column) = {words[2 * cell * stride], words[(2 * cell + 1) * stride]};
      } else {
        moments.products(row, column) = words[cell * stride];
      }
      if (column < indices.count) moments.products(column, row) = moments.products(row, column);
    };
    for (Index level = dummies[i].first_level; level < codes[i].level_count; ++level) {
      const Index row = indices.level_zero[i] + level, other_count = codes[j].level_count;
      if (i == j) {
        set_product(row, row, level, 0);
        for (Index k = 0; k < std::ssize(panel_columns); ++k)
          set_product(row, panel_columns[k], level, k);
      } else {
        for (Index other = dummies[j].first_level; other < other_count; ++other)
          set_product(row, indices.level_zero[j] + other, level * other_count + other, 0);
      }
    }
  }
  return moments;
}

}  // namespace

std::optional<Solution> fit_coded_normal_equation(const RowBlock& numeric,
                                                  std::span<const DummyColumns> dummies,
                                                  const Model& model, const Context& context) {
  const Index width = DesignIndices(numeric.variable_count, dummies).count + numeric.target_count();
  if (!is_double_double_as_fast(numeric.rows, width)) {
    auto solution = solve(compute_coded_moments<double>(numeric, dummies, context), model, context);
    if (solution) return solution;
  }
  auto moments = compute_coded_moments<DoubleDouble>(numeric, dummies, context);
  if (needs_witness(moments)) return std::nullopt;
  Solution solution = solve_double_double(std::move(moments), model, context);
  const auto& solved = std::get<Factorization<DoubleDouble>>(solution.factorization).moments;
  const auto coefficients = Matrix<DoubleDouble>::convert(solution.transformed_coefficients);
  const std::vector<double> residual = solved.compute_residual_products(coefficients).squares;
  if (!solution.redundant.empty() || has_residual_cancellation(solved, coefficients, residual))
    return std::nullopt;
  return solution;
}

}  // namespace gramfit::detail
