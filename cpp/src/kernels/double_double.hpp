#pragma once

// Double-double arithmetic, on doubles or on vectors of them. It depends on every rounding
// happening as written: no -ffast-math, and no contraction.

#include "kernels/simd.hpp"

#ifdef __FAST_MATH__
#error "gramfit gives wrong results under -ffast-math"
#endif

namespace gramfit::detail {
inline namespace GRAMFIT_TARGET {

// The unevaluated sum hi + lo.
template <class T>
struct DoubleDoubleOf {
  T hi{};
  T lo{};
};

using DoubleDouble = DoubleDoubleOf<double>;

template <class T>
GRAMFIT_INLINE DoubleDoubleOf<T> two_sum(T a, T b) {
  const T total = a + b;
  const T b_virtual = total - a;
  return {total, (a - (total - b_virtual)) + (b - b_virtual)};
}

template <class T>
GRAMFIT_INLINE DoubleDoubleOf<T> normalize(T hi, T lo) {
  const T total = hi + lo;
  return {total, lo - (total - hi)};
}

template <class T>
GRAMFIT_INLINE DoubleDoubleOf<T> two_product(T a, T b) {
  const T product = a * b;
  if constexpr (GRAMFIT_HAS_FMA == 0) {
    constexpr double kSplitter = 0x1p27 + 1;
    const T a_high = a * kSplitter - (a * kSplitter - a);
    const T b_high = b * kSplitter - (b * kSplitter - b);
    const T a_low = a - a_high;
    const T b_low = b - b_high;
    return {product,
            ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low};
  } else if constexpr (sizeof(T) == sizeof(double)) {
    return {product, __builtin_fma(a, b, -product)};
  } else {
    return {product, multiply_add(a, b, -product)};
  }
}

template <class T>
GRAMFIT_INLINE DoubleDoubleOf<T> operator-(DoubleDoubleOf<T> a) {
  return {-a.hi, -a.lo};
}

template <class T>
GRAMFIT_INLINE DoubleDoubleOf<T> operator+(DoubleDoubleOf<T> a, DoubleDoubleOf<T> b) {
  const DoubleDoubleOf<T> total = two_sum(a.hi, b.hi);
  return normalize(total.hi, total.lo + (a.lo + b.lo));
}

template <class T>
GRAMFIT_INLINE DoubleDoubleOf<T> operator+(DoubleDoubleOf<T> a, T b) {
  const DoubleDoubleOf<T> total = two_sum(a.hi, b);
  return normalize(total.hi, total.lo + a.lo);
}

template <class T, class Other>
GRAMFIT_INLINE DoubleDoubleOf<T> operator-(DoubleDoubleOf<T> a, Other b) {
  return a + -b;
}

template <class T>
GRAMFIT_INLINE DoubleDoubleOf<T> operator*(DoubleDoubleOf<T> a, DoubleDoubleOf<T> b) {
  const DoubleDoubleOf<T> product = two_product(a.hi, b.hi);
  return normalize(product.hi, product.lo + (a.lo * b.hi + a.hi * b.lo));
}

template <class T>
GRAMFIT_INLINE DoubleDoubleOf<T> operator*(DoubleDoubleOf<T> a, T b) {
  const DoubleDoubleOf<T> product = two_product(a.hi, b);
  return normalize(product.hi, product.lo + a.lo * b);
}

template <class T>
GRAMFIT_INLINE DoubleDoubleOf<T> operator/(DoubleDoubleOf<T> a, DoubleDoubleOf<T> b) {
  const T quotient = a.hi / b.hi;
  return normalize(quotient, (a - b * quotient).hi / b.hi);
}

template <class T, class Other>
GRAMFIT_INLINE void operator+=(DoubleDoubleOf<T>& a, Other b) {
  a = a + b;
}

template <class T, class Other>
GRAMFIT_INLINE void operator-=(DoubleDoubleOf<T>& a, Other b) {
  a = a - b;
}

// One Newton step to sqrt(a), for a > 0 and root = sqrt(a.hi).
template <class T>
GRAMFIT_INLINE DoubleDoubleOf<T> refine_square_root(DoubleDoubleOf<T> a, T root) {
  const DoubleDoubleOf<T> square = two_product(root, root);
  return normalize(root, (((a.hi - square.hi) - square.lo) + a.lo) / (root + root));
}

// Conversions for code that is generic over double and DoubleDouble.
GRAMFIT_INLINE double to_float64(double a) { return a; }
GRAMFIT_INLINE double to_float64(DoubleDouble a) { return a.hi; }
GRAMFIT_INLINE DoubleDouble to_double_double(double a) { return {a, 0.0}; }
GRAMFIT_INLINE DoubleDouble to_double_double(DoubleDouble a) { return a; }

template <class Scalar>
constexpr bool kIsDoubleDouble = sizeof(Scalar) == sizeof(DoubleDouble);

template <class Scalar, class From>
GRAMFIT_INLINE Scalar convert_precision(From a) {
  if constexpr (kIsDoubleDouble<Scalar>) {
    return to_double_double(a);
  } else {
    return to_float64(a);
  }
}

}  // namespace GRAMFIT_TARGET
}  // namespace gramfit::detail
