#include "api/input.hpp"

#include <cmath>
#include <string>

namespace gramfit::detail {
namespace {

void append_columns(RowBlock& row_block, const Columns& view, const char* argument_name) {
  if (view.rows < 0 || view.cols < 0)
    throw_invalid_argument(argument_name, " has shape ", view.rows, " x ", view.cols, ".");
  if (view.cols == 0) throw_invalid_argument(argument_name, " has no columns.");
  if (view.rows != row_block.rows)
    throw_invalid_argument("X has ", row_block.rows, " rows, but ", argument_name, " has ",
                           view.rows, ".");
  if (view.data == nullptr && view.rows > 0)
    throw_invalid_argument(argument_name, " is a null pointer.");
  const Index size = view.is_float ? 4 : 8;
  row_block.append(view.data, view.is_float ? Type::float32 : Type::float64, view.cols,
                   view.row_stride * size, view.rows > 0 ? view.column_stride * size : 0);
}

}  // namespace

void validate_options(const Options& options) {
  if (!std::isfinite(options.ridge) || options.ridge < 0) {
    throw_invalid_argument("ridge must be finite and at least 0, not ", options.ridge, ".");
  }
  if (options.degree < 1 || options.degree > kMaxDegree) {
    throw_invalid_argument("degree must be from 1 to the limit of ", kMaxDegree, ", not ",
                           options.degree, ".");
  }
  if (options.threads < 0)
    throw_invalid_argument("threads must be at least 0, not ", options.threads, ".");
  if (options.redundant > Redundant::raise)
    throw_invalid_argument("redundant must be share, drop or raise.");
}

Model make_model(const Options& options) {
  return {options.intercept, options.ridge, options.redundant == Redundant::share};
}

RowBlock make_row_block(const Columns& X) {
  RowBlock row_block{X.rows, X.cols, {}, {}};
  append_columns(row_block, X, "X");
  return row_block;
}

RowBlock make_row_block(const Columns& X, const Columns& Y, const Options& options) {
  validate_options(options);
  RowBlock row_block = make_row_block(X);
  append_columns(row_block, Y, "y");
  if (options.weights.rows != 0) {
    if (options.weights.cols != 1) throw_invalid_argument("weights must have one value per row.");
    append_columns(row_block, options.weights, "weights");
    row_block.weights = row_block.columns.back();
    row_block.columns.pop_back();
  }
  return row_block;
}

void require_one_column(const Columns& y) {
  if (y.cols > 1)
    throw_invalid_argument("y has ", y.cols, " columns, but this function takes one target.");
}

}  // namespace gramfit::detail
