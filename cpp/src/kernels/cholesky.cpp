// Forward substitution on a strip of columns: the core of the Cholesky factorization and of both
// triangular solves.

#include "kernels/double_double.hpp"
#include "kernels/kernels.hpp"

namespace gramfit::detail {
inline namespace GRAMFIT_TARGET {
namespace {

// With the rows of a tile, this fills the registers. A strip is a whole number of tiles wide.
constexpr int kFactorVectors = kLanes == 2 ? 2 : 3;

template <bool IsDoubleDouble, int Vectors>
struct Tile {
  static constexpr int kRows = IsDoubleDouble && kLanes == 2 ? 2 : kRegisters / 4;
  static constexpr Index kWidth = Index{Vectors} * kLanes;
  using Value = DoubleDoubleOf<Vec>;

  static GRAMFIT_INLINE Value load_value(const Strip& strip, Index index) {
    if constexpr (IsDoubleDouble) return {load(strip.hi + index), load(strip.lo + index)};
    return {load(strip.hi + index), Vec{}};
  }

  static GRAMFIT_INLINE void store_value(const Strip& strip, Index index, Value value) {
    if constexpr (IsDoubleDouble) {
      value = two_sum(value.hi, value.lo);
      store(strip.lo + index, value.lo);
    }
    store(strip.hi + index, value.hi);
  }

  static GRAMFIT_INLINE Value load_entry(const Triangle& upper, Index index) {
    if constexpr (IsDoubleDouble) return {splat(upper.hi[index]), splat(upper.lo[index])};
    return {splat(upper.hi[index]), Vec{}};
  }

  // In double-double, `sum` is not normalized until `store_value`.
  static GRAMFIT_INLINE void subtract_product(Value& sum, Value a, Value b) {
    if constexpr (IsDoubleDouble) {
      const Value product = two_product(a.hi, b.hi);
      const Vec low_terms = multiply_add(a.lo, b.hi, multiply_add(a.hi, b.lo, product.lo));
      const Value difference = two_sum(sum.hi, -product.hi);
      sum = {difference.hi, sum.lo + (difference.lo - low_terms)};
    } else {
      sum.hi = multiply_add(-a.hi, b.hi, sum.hi);
    }
  }

  // Eliminates rows [begin, end) of `strip` from the Rows rows that start at `row`. Their columns
  // of `upper` start at `column`, and only `valid_count` of those exist.
  template <int Rows>
  static GRAMFIT_INLINE void eliminate(const Triangle& upper, Index column, Index valid_count,
                                       Index begin, Index end, const Strip& strip, Index row) {
    Value sums[Rows][Vectors];
    Index columns[Rows];
    GRAMFIT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      // Factor strips are padded, so their columns are contiguous and need no bounds clamp.
      columns[r] =
          Vectors > 1 ? column + r : (column + min_index(r, valid_count - 1)) * upper.column_step;
      GRAMFIT_UNROLL
      for (Index v = 0; v < Vectors; ++v)
        sums[r][v] = load_value(strip, (row + r) * kWidth + v * kLanes);
    }
    for (Index k = begin; k < end; ++k) {
      Value solved[Vectors];
      GRAMFIT_UNROLL
      for (Index v = 0; v < Vectors; ++v) solved[v] = load_value(strip, k * kWidth + v * kLanes);
      GRAMFIT_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Value factor = load_entry(upper, k * upper.row_step + columns[r]);
        GRAMFIT_UNROLL
        for (int v = 0; v < Vectors; ++v) subtract_product(sums[r][v], factor, solved[v]);
      }
    }
    GRAMFIT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      GRAMFIT_UNROLL
      for (Index v = 0; v < Vectors; ++v)
        store_value(strip, (row + r) * kWidth + v * kLanes, sums[r][v]);
    }
  }

  static GRAMFIT_INLINE void scale_row(const Strip& strip, Index row, const double* inverse) {
    const Value multiplier{splat(inverse[2 * row]), splat(inverse[2 * row + 1])};
    GRAMFIT_UNROLL
    for (Index v = 0; v < Vectors; ++v) {
      const Index index = row * kWidth + v * kLanes;
      const Value value = load_value(strip, index);
      store_value(strip, index,
                  IsDoubleDouble ? value * multiplier : Value{value.hi * multiplier.hi, Vec{}});
    }
  }

  // Calls pivot(row) after all earlier rows are eliminated from `row`, and before it is scaled.
  template <class Pivot>
  static void sweep(const Triangle& upper, const double* inverse, Index begin, Index end,
                    const Strip& strip, Pivot pivot) {
    for (Index first = begin; first < end; first += kRows) {
      if (first > 0) eliminate<kRows>(upper, first - begin, end - first, 0, first, strip, first);
      for (Index row = first; row < min_index(first + kRows, end); ++row) {
        eliminate<1>(upper, row - begin, 1, first, row, strip, row);
        pivot(row);
        scale_row(strip, row, inverse);
      }
    }
  }

  static void substitute(const Triangle& upper, const double* inverse, Index begin, Index end,
                         const Strip& strip) {
    sweep(upper, inverse, begin, end, strip, [](Index) {});
  }

  static void factorize(const double* pivot_tolerance, double* inverse, Index begin, Index end,
                        const Strip& strip) {
    sweep({strip.hi, strip.lo, kWidth, 1}, inverse, begin, end, strip, [&](Index row) {
      const Index index = row * kWidth + row - begin;
      DoubleDouble reciprocal;
      if (strip.hi[index] > pivot_tolerance[row]) {
        reciprocal.hi = 1.0 / __builtin_sqrt(strip.hi[index]);
        if constexpr (IsDoubleDouble) {
          const DoubleDouble one =
              DoubleDouble{strip.hi[index], strip.lo[index]} * reciprocal.hi * reciprocal.hi;
          const double error = (1.0 - one.hi) - one.lo;
          reciprocal = normalize(reciprocal.hi, reciprocal.hi * error * (0.5 + 0.375 * error));
        }
      }
      inverse[2 * row] = reciprocal.hi;
      inverse[2 * row + 1] = reciprocal.lo;
    });
  }
};

}  // namespace
}  // namespace GRAMFIT_TARGET

template <>
Index get_strip_width<kTarget>(bool double_double, bool for_factor) {
  return !double_double && for_factor ? Tile<false, kFactorVectors>::kWidth : kLanes;
}

template <>
void substitute<kTarget>(const Triangle& upper, const double* inverse, Index begin, Index end,
                         const Strip& strip, bool for_factor) {
  if (strip.lo != nullptr) {
    Tile<true, 1>::substitute(upper, inverse, begin, end, strip);
  } else if (for_factor) {
    Tile<false, kFactorVectors>::substitute(upper, inverse, begin, end, strip);
  } else {
    Tile<false, 1>::substitute(upper, inverse, begin, end, strip);
  }
}

template <>
void factorize_diagonal_block<kTarget>(const double* pivot_tolerance, double* inverse, Index begin,
                                       Index end, const Strip& strip) {
  if (strip.lo != nullptr) {
    Tile<true, 1>::factorize(pivot_tolerance, inverse, begin, end, strip);
  } else {
    Tile<false, kFactorVectors>::factorize(pivot_tolerance, inverse, begin, end, strip);
  }
}

}  // namespace gramfit::detail
