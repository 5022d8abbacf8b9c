#include <cmath>
#include <gramfit/fit.hpp>

#include "api/input.hpp"
#include "api/result.hpp"
#include "core/passes.hpp"

namespace gramfit {
namespace {

using namespace detail;

void require_column_count(const FitState& state, Index column_count) {
  const Index expected = state.solution.transform.variable_count();
  if (column_count != expected) {
    throw_invalid_argument("X has ", column_count, " columns, but the fit has ", expected, ".");
  }
}

// Reports the first non-finite value of X, or else an overflow.
[[noreturn]] void throw_not_finite(const Columns& X) {
  make_row_block(X).check_values();
  throw_invalid_argument("A prediction overflows float64: X is far outside the training data.");
}

template <class T>
void predict_rows(const FitState& state, Index target, const Columns& X, std::span<double> out) {
  for (Index i = 0; i < X.rows; ++i) {
    const T* const row = static_cast<const T*>(X.data) + i * X.row_stride;
    out[i] = X.column_stride == 1 ? state.predictor.predict(target, [&](Index j) { return row[j]; })
                                  : state.predictor.predict(
                                        target, [&](Index j) { return row[j * X.column_stride]; });
    if (!std::isfinite(out[i])) throw_not_finite(X);
  }
}

template <class T>
double predict_one_row(const FitState& state, Index target, std::span<const T> row) {
  require_column_count(state, std::ssize(row));
  const double value = state.predictor.predict(target, [row](Index j) { return row[j]; });
  if (!std::isfinite(value)) throw_not_finite(MatrixView<T>::row_major(row.data(), 1, row.size()));
  return value;
}

}  // namespace

const FitState& Fit::get_state() const {
  if (!state_) throw_invalid_argument("This Fit is empty. Assign it the result of gramfit::fit.");
  return *state_;
}

std::vector<double> Fit::predict(const Columns& X) const {
  const FitState& state = get_state();
  require_column_count(state, X.cols);
  const RowBlock row_block = make_row_block(X);
  // Keep only this fit's target in the transform.
  ColumnTransform transform = state.solution.transform;
  transform.shift[X.cols] = transform.shift[X.cols + target_];
  transform.exponent[X.cols] = transform.exponent[X.cols + target_];
  transform.shift.resize(X.cols + 1);
  transform.exponent.resize(X.cols + 1);
  const auto coefficients = Matrix<double>::generate(
      transform.design_column_count(), 1,
      [&](Index i, Index) { return state.solution.transformed_coefficients(i, target_); });
  std::vector<double> values(X.rows);
  if (!write_predictions(row_block, transform, coefficients, values.data(), 1, 0,
                         {state.threads, {}})) {
    throw_not_finite(X);
  }
  return values;
}

void Fit::predict(const Columns& X, std::span<double> out) const {
  const FitState& state = get_state();
  require_column_count(state, X.cols);
  if (std::ssize(out) != X.rows) {
    throw_invalid_argument("X has ", X.rows, " rows, but out has ", out.size(), " values.");
  }
  if (X.data == nullptr && X.rows > 0) throw_invalid_argument("X is a null pointer.");
  (X.is_float ? predict_rows<float> : predict_rows<double>)(state, target_, X, out);
}

double Fit::predict_row(std::span<const double> row) const {
  return predict_one_row(get_state(), target_, row);
}

double Fit::predict_row(std::span<const float> row) const {
  return predict_one_row(get_state(), target_, row);
}

}  // namespace gramfit
