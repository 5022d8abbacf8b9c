#pragma once

#include <cmath>
#include <vector>

#include "kernels/double_double.hpp"
#include "runtime/memory.hpp"

namespace gramfit::detail {

// A zero-initialized, row-major matrix of double or DoubleDouble.
template <class Scalar>
class Matrix {
 public:
  Matrix() = default;
  Matrix(Index rows, Index cols) : rows_(rows), cols_(cols), values_(rows * cols) {}

  template <class Entry>
  static Matrix generate(Index rows, Index cols, Entry entry) {
    Matrix result(rows, cols);
    for (Index i = 0; i < rows; ++i) {
      for (Index j = 0; j < cols; ++j) result(i, j) = convert_precision<Scalar>(entry(i, j));
    }
    return result;
  }

  template <class Other>
  static Matrix convert(const Matrix<Other>& other) {
    return generate(other.rows(), other.cols(), [&](Index i, Index j) { return other(i, j); });
  }

  [[nodiscard]] Index rows() const { return rows_; }
  [[nodiscard]] Index cols() const { return cols_; }
  Scalar& operator()(Index i, Index j) { return values_[i * cols_ + j]; }
  const Scalar& operator()(Index i, Index j) const { return values_[i * cols_ + j]; }

  // In double-double, high and low words alternate.
  double* data() { return reinterpret_cast<double*>(values_.data()); }
  [[nodiscard]] const double* data() const {
    return reinterpret_cast<const double*>(values_.data());
  }

  [[nodiscard]] Matrix transposed() const {
    return generate(cols_, rows_, [&](Index i, Index j) { return (*this)(j, i); });
  }

  // Row `to` += factor * row `from`.
  void add_row(Index to, Index from, Scalar factor) {
    for (Index j = 0; j < cols_; ++j) (*this)(to, j) += (*this)(from, j) * factor;
  }

  // this -= a * b.
  void subtract_product(const Matrix& a, const Matrix& b) {
    for (Index i = 0; i < rows_; ++i) {
      for (Index k = 0; k < a.cols_; ++k) {
        for (Index j = 0; j < cols_; ++j) (*this)(i, j) -= a(i, k) * b(k, j);
      }
    }
  }

 private:
  Index rows_ = 0;
  Index cols_ = 0;
  std::vector<Scalar, HugePageAllocator<Scalar>> values_;
};

// value * 2^exponent. Nearly all exponents are zero, and the library call is slow.
inline double scale_by_power_of_two(double value, int exponent) {
  return exponent == 0 ? value : std::ldexp(value, exponent);
}

inline DoubleDouble scale_by_power_of_two(DoubleDouble value, int exponent) {
  return {scale_by_power_of_two(value.hi, exponent), scale_by_power_of_two(value.lo, exponent)};
}

inline int get_exponent(double value) {
  int exponent = 0;
  std::frexp(value, &exponent);
  return exponent;
}

inline double square(double value) { return value * value; }

}  // namespace gramfit::detail
