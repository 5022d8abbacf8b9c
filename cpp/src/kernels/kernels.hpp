#pragma once

// The entry points of the kernels. Each is specialized once per instruction set, and `dispatch`
// selects one. Their arguments are aggregates with no member functions.

#include "runtime/target.hpp"

namespace gramfit::detail {

enum class Type : std::uint8_t { float64, float32, int64, uint64 };

// A column in the caller's memory. Kernels read it as value * scale - offset.
struct Column {
  const char* data = nullptr;
  Index stride = 0;  // bytes from row to row
  Type type = Type::float64;
  Index run = 1;  // adjacent columns in memory, starting with this one
  double scale = 1.0;
  double offset = 0.0;
};

// The kernels' view of a RowBlock. A panel holds a block of its rows, with one panel column per
// design column (the constant, then the terms) and per target, each multiplied by sqrt(weight).
struct Layout {
  const Column* columns;  // the variables, the targets, and the weights if `weighted`
  Index variable_count;
  Index design_column_count;
  Index target_count;
  bool weighted;
  const Index* parent;  // design column i > variable_count is column parent[i] * variable factor[i]
  const Index* factor;
};

// A kernel's block size in rows, and its buffer sizes in doubles. Buffers are 64-byte aligned.
struct WorkspaceSize {
  Index block_rows;
  Index scratch;
  Index sums;
};

// A range of rows to add to `sums`, which start at zero.
struct RowRange {
  Index begin;
  Index end;
  double* scratch;
  double* sums;
};

// The first entries of the sums of `compute_moments`. Only `unpack_moments` reads the rest.
enum MomentsHeader : std::uint8_t { kRowCount, kMaxWeight, kLogWeights, kMomentsHeader = 8 };

template <Isa>
WorkspaceSize get_moments_workspace(const Layout& layout, Index rows, bool double_double);

// In double-double, row_range.sums holds workspace.sums high words, then as many low words.
template <Isa>
void compute_moments(const Layout& layout, const WorkspaceSize& workspace, bool double_double,
                     const RowRange& row_range);

// total += part, where `total` is double-double and `part` is float64 or double-double.
template <Isa>
void add_sums(Index count, double* total, const double* part, bool is_part_double_double);

// Fills `products` (design columns x panel columns) and `squares` (one per target). In double-
// double, high and low words alternate.
template <Isa>
void unpack_moments(const Layout& layout, const WorkspaceSize& workspace, bool double_double,
                    const double* sums, double* products, double* squares);

// `coefficients` is targets x design columns. The sums are Σw, then Σwr² for each target, then the
// gradient in the order of `coefficients`.
template <Isa>
WorkspaceSize get_residual_workspace(const Layout& layout, Index rows, Index output_count);

template <Isa>
void compute_cost_and_gradient(const Layout& layout, const WorkspaceSize& workspace,
                               const double* coefficients, bool with_gradient,
                               const RowRange& row_range);

// The sums are Σwr² for each target. `coefficients` is design columns x targets in double-double,
// and the workspace is that of double-double moments.
template <Isa>
void compute_double_double_cost(const Layout& layout, const WorkspaceSize& workspace,
                                const double* coefficients, const RowRange& row_range);

// The output of predictions: data[row * row_step + target * target_step] = model * scale + shift.
struct Predictions {
  double* data;
  Index row_step;
  Index target_step;
  Index target_count;
  const double* scale;
  const double* shift;
};

// `layout` has no targets. Returns whether all the predictions are finite.
template <Isa>
bool compute_predictions(const Layout& layout, const WorkspaceSize& workspace,
                         const double* coefficients, const Predictions& out,
                         const RowRange& row_range);

template <Isa>
WorkspaceSize get_column_range_workspace(const Layout& layout, Index rows);

// Writes the minimum of each column to the sums, then the maximum of each.
template <Isa>
void compute_column_range(const Layout& layout, const WorkspaceSize& workspace,
                          const RowRange& row_range);

// Entry (row, column) of a triangular factor is hi[row * row_step + column * column_step].
struct Triangle {
  const double* hi;
  const double* lo;  // null in float64
  Index row_step;
  Index column_step;
};

// Some columns of a matrix, row after row, padded with zeros to a multiple of kStripPadding rows.
struct Strip {
  double* hi;
  double* lo;  // null in float64
};

constexpr Index kStripPadding = 8;

// Returns the column count of a strip, for a factorization or for right-hand sides.
template <Isa>
Index get_strip_width(bool double_double, bool for_factor);

// Forward substitution of rows [begin, end) of `strip`, whose earlier rows are solved. Column 0 of
// `upper` is column `begin` of the factor. `inverse` holds each pivot's double-double reciprocal,
// or 0.
template <Isa>
void substitute(const Triangle& upper, const double* inverse, Index begin, Index end,
                const Strip& strip, bool for_factor);

// The Cholesky step on the diagonal block, rows [begin, end), of a strip. It fills `inverse`.
template <Isa>
void factorize_diagonal_block(const double* pivot_tolerance, double* inverse, Index begin,
                              Index end, const Strip& strip);

}  // namespace gramfit::detail
