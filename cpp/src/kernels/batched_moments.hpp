#pragma once

// Centered moments of kLanes sets of rows, and the pairwise update that merges them.

#include "kernels/batched.hpp"
#include "kernels/double_double.hpp"

namespace gramfit::detail::batched {
inline namespace GRAMFIT_TARGET {

using DoubleDoubleVec = DoubleDoubleOf<Vec>;

template <class Scalar>
constexpr bool kIsDoubleDoubleVec = sizeof(Scalar) == sizeof(DoubleDoubleVec);

GRAMFIT_INLINE Vec get_high(Vec a) { return a; }
GRAMFIT_INLINE Vec get_high(DoubleDoubleVec a) { return a.hi; }
GRAMFIT_INLINE Vec max_lanes(Vec a, Vec b) { return select(a > b, a, b); }
GRAMFIT_INLINE Vec min_lanes(Vec a, Vec b) { return select(a < b, a, b); }
GRAMFIT_INLINE Vec select_lanes(IntVec mask, Vec if_true, Vec if_false) {
  return select(mask, if_true, if_false);
}
GRAMFIT_INLINE Vec add_product(Vec sum, Vec a, Vec b) { return multiply_add(a, b, sum); }
GRAMFIT_INLINE DoubleDoubleVec add_product(DoubleDoubleVec sum, DoubleDoubleVec a,
                                           DoubleDoubleVec b) {
  return sum + a * b;
}
GRAMFIT_INLINE DoubleDoubleVec scale_by_power_of_two(DoubleDoubleVec a, Vec power) {
  return {a.hi * power, a.lo * power};
}

GRAMFIT_INLINE DoubleDoubleVec select_lanes(IntVec mask, DoubleDoubleVec if_true,
                                            DoubleDoubleVec if_false) {
  return {select(mask, if_true.hi, if_false.hi), select(mask, if_true.lo, if_false.lo)};
}

template <class Scalar>
GRAMFIT_INLINE Scalar from_vec(Vec a) {
  if constexpr (kIsDoubleDoubleVec<Scalar>) {
    return {a, Vec{}};
  } else {
    return a;
  }
}

template <class Scalar>
GRAMFIT_INLINE Scalar subtract(Vec a, Vec b) {
  if constexpr (kIsDoubleDoubleVec<Scalar>) {
    return two_sum(a, -b);
  } else {
    return a - b;
  }
}

// Replaces 0 by 1, for a divisor whose dividend is then also 0.
template <class Scalar>
GRAMFIT_INLINE Scalar replace_zero(Scalar a) {
  return select_lanes(get_high(a) == 0.0, from_vec<Scalar>(splat(1.0)), a);
}

// Returns a power of four within a factor of four of |a|, clamped to [2^-1022, 2^1022].
GRAMFIT_INLINE Vec compute_power_of_four(Vec a) {
  constexpr Index kEvenExponent = 0x7fe0'0000'0000'0000;
  constexpr Index kOddExponent = 0x0010'0000'0000'0000;
  const IntVec bits = (load_as<IntVec>(&a) & kEvenExponent) | kOddExponent;
  return min_lanes(load_as<Vec>(&bits), splat(0x1p1022));
}

// A view of an array of Scalar in the scratch.
template <class Scalar>
struct VectorArray {
  static constexpr Index kStep = sizeof(Scalar) / sizeof(double);
  double* data;

  GRAMFIT_INLINE VectorArray operator+(Index count) const { return {data + count * kStep}; }

  GRAMFIT_INLINE Scalar operator[](Index index) const {
    if constexpr (kIsDoubleDoubleVec<Scalar>) {
      return {load(data + index * kStep), load(data + index * kStep + kLanes)};
    } else {
      return load(data + index * kStep);
    }
  }

  GRAMFIT_INLINE void set(Index index, Scalar value) const {
    store(data + index * kStep, get_high(value));
    if constexpr (kIsDoubleDoubleVec<Scalar>) store(data + index * kStep + kLanes, value.lo);
  }
};

// One row of data in each lane. Only integers have a low word.
struct Row {
  Vec weight;
  VectorArray<Vec> value;
  VectorArray<Vec> low;
};

// A view of the moments of kLanes segments. Each mean is origin + offset, where origin is the value
// in the row of maximum weight. kColumns > 0 fixes the column count, so that loops unroll.
template <class Element, int kColumns>
struct CenteredMoments {
  using Scalar = Element;
  static constexpr Index kCapacity = kColumns > 0 ? kColumns : kMaxColumns;
  enum Header : std::uint8_t { kCount, kMaxWeight, kHeader };

  double* data;
  Index dynamic_columns;

  [[nodiscard]] GRAMFIT_INLINE Index columns() const {
    return kColumns > 0 ? kColumns : dynamic_columns;
  }
  [[nodiscard]] GRAMFIT_INLINE VectorArray<Vec> header() const { return {data}; }
  [[nodiscard]] GRAMFIT_INLINE VectorArray<Vec> origin() const { return header() + kHeader; }
  // Double-double only: the power of four that divides each column, then that of the weights.
  [[nodiscard]] GRAMFIT_INLINE VectorArray<Vec> scales() const { return origin() + columns(); }
  [[nodiscard]] GRAMFIT_INLINE VectorArray<Scalar> weight() const {
    return {(scales() + (kIsDoubleDoubleVec<Scalar> ? columns() + 1 : 0)).data};
  }
  [[nodiscard]] GRAMFIT_INLINE VectorArray<Scalar> offset() const { return weight() + 1; }
  // The upper triangle, row by row.
  [[nodiscard]] GRAMFIT_INLINE VectorArray<Scalar> products() const { return offset() + columns(); }

  [[nodiscard]] GRAMFIT_INLINE Index field_count() const {
    const Index sums = 1 + columns() + columns() * (columns() + 1) / 2;
    return kHeader + columns() + (kIsDoubleDoubleVec<Scalar> ? columns() + 1 + 2 * sums : sums);
  }

  GRAMFIT_INLINE CenteredMoments operator+(Index count) const {
    return {data + count * field_count() * kLanes, dynamic_columns};
  }

  void clear() const {
    for (Index field = 0; field < field_count(); ++field) header().set(field, Vec{});
  }

  // Loads `count` consecutive records into the first lanes, and zeros the other lanes.
  void read(const double* source, Index count) const {
    if (count < kLanes) clear();
    for (Index lane = 0; lane < count; ++lane) {
      for (Index field = 0; field < field_count(); ++field) data[field * kLanes + lane] = *source++;
    }
  }

  // Copies lane k of the moments at source + indices[k], for each k.
  GRAMFIT_INLINE void gather(CenteredMoments source, const Index* indices) const {
    for (Index field = 0; field < field_count(); ++field) {
      Vec values{};
      GRAMFIT_UNROLL
      for (int lane = 0; lane < kLanes; ++lane)
        values[lane] = (source + indices[lane]).data[field * kLanes + lane];
      header().set(field, values);
    }
  }

  void write(double* destination, Index count) const {
    for (Index lane = 0; lane < count; ++lane) {
      for (Index field = 0; field < field_count(); ++field)
        *destination++ = data[field * kLanes + lane];
    }
  }
};

// The ratios that convert one operand of a merge to the common scales. A no-op in float64.
template <class Moments>
struct Rescaling {
  Vec ratio[kIsDoubleDoubleVec<typename Moments::Scalar> ? Moments::kCapacity + 1 : 1];

  template <class Value>
  [[nodiscard]] GRAMFIT_INLINE Value rescale(Value value, Index column) const {
    if constexpr (!kIsDoubleDoubleVec<typename Moments::Scalar>) {
      return value;
    } else if constexpr (kIsDoubleDoubleVec<Value>) {
      return scale_by_power_of_two(value, ratio[column]);
    } else {
      return value * ratio[column];
    }
  }

  template <class Scalar>
  [[nodiscard]] GRAMFIT_INLINE Scalar rescale_product(Scalar value, Index i, Index j,
                                                      Index weights) const {
    if constexpr (kIsDoubleDoubleVec<Scalar>) {
      return scale_by_power_of_two(value, ratio[i] * ratio[weights] * ratio[j]);
    } else {
      return value;
    }
  }
};

// `out` may alias `a` or `b`. The mean is updated from the operand with the larger maximum weight,
// so that an outlier of small weight adds no rounding error of its own magnitude.
template <class Moments>
GRAMFIT_INLINE void merge_lanes(Moments a, Moments b, Moments out) {
  using Scalar = typename Moments::Scalar;
  const Index q = a.columns();
  Rescaling<Moments> from_a;
  Rescaling<Moments> from_b;
  if constexpr (kIsDoubleDoubleVec<Scalar>) {
    for (Index j = 0; j <= q; ++j) {
      const Vec scale = compute_power_of_four(max_lanes(a.scales()[j], b.scales()[j]));
      const Vec inverse = 1.0 / scale;
      from_a.ratio[j] = a.scales()[j] * inverse;
      from_b.ratio[j] = b.scales()[j] * inverse;
      out.scales().set(j, scale);
    }
  }
  const Vec a_max_weight = from_a.rescale(a.header()[Moments::kMaxWeight], q);
  const Vec b_max_weight = from_b.rescale(b.header()[Moments::kMaxWeight], q);
  const Scalar a_weight = from_a.rescale(a.weight()[0], q);
  const Scalar b_weight = from_b.rescale(b.weight()[0], q);
  const IntVec is_b_reference = b_max_weight > a_max_weight;
  const Scalar weight = a_weight + b_weight;
  const Scalar fraction = select_lanes(is_b_reference, a_weight, b_weight) / replace_zero(weight);
  const Scalar step = select_lanes(is_b_reference, -fraction, fraction);
  const Scalar joint_weight = fraction * select_lanes(is_b_reference, b_weight, a_weight);
  out.header().set(Moments::kCount, a.header()[Moments::kCount] + b.header()[Moments::kCount]);
  out.header().set(Moments::kMaxWeight, select(is_b_reference, b_max_weight, a_max_weight));
  out.weight().set(0, weight);

  Vec delta_storage[Moments::kCapacity * VectorArray<Scalar>::kStep / kLanes];
  const VectorArray<Scalar> delta{reinterpret_cast<double*>(delta_storage)};
  for (Index j = 0; j < q; ++j) {
    const Vec a_origin = from_a.rescale(a.origin()[j], j);
    const Vec b_origin = from_b.rescale(b.origin()[j], j);
    const Scalar a_offset = from_a.rescale(a.offset()[j], j);
    const Scalar b_offset = from_b.rescale(b.offset()[j], j);
    delta.set(j, subtract<Scalar>(b_origin, a_origin) + (b_offset - a_offset));
    out.origin().set(j, select(is_b_reference, b_origin, a_origin));
    out.offset().set(j,
                     add_product(select_lanes(is_b_reference, b_offset, a_offset), delta[j], step));
  }
  for (Index i = 0, index = 0; i < q; ++i) {
    const Scalar weighted_delta = delta[i] * joint_weight;
    for (Index j = i; j < q; ++j, ++index) {
      const Scalar sum = from_a.rescale_product(a.products()[index], i, j, q) +
                         from_b.rescale_product(b.products()[index], i, j, q);
      out.products().set(index, add_product(sum, weighted_delta, delta[j]));
    }
  }
}

// Multiplies the weight of every row by `factor`. `out` may alias `a`.
template <class Moments>
GRAMFIT_INLINE void decay_moments(Moments a, Vec factor, Moments out) {
  const Index q = a.columns();
  const auto multiplier = from_vec<typename Moments::Scalar>(factor);
  if (out.data != a.data) {
    for (Index field = 0; field < a.field_count(); ++field)
      out.header().set(field, a.header()[field]);
  }
  out.header().set(Moments::kMaxWeight, a.header()[Moments::kMaxWeight] * factor);
  out.weight().set(0, a.weight()[0] * multiplier);
  for (Index index = 0; index < q * (q + 1) / 2; ++index)
    out.products().set(index, a.products()[index] * multiplier);
}

// Replaces each column that `is_excluded` by a unit vector orthogonal to all others, in a row of
// its own. Its coefficient is then 0, and it takes no degree of freedom.
template <class Moments>
void exclude_columns(Moments moments, int lane, const bool* is_excluded) {
  using Scalar = typename Moments::Scalar;
  const Index q = moments.columns();
  const auto set_lane = [&](VectorArray<Scalar> entry, double value) {
    entry.data[lane] = value;
    if constexpr (kIsDoubleDoubleVec<Scalar>) entry.data[kLanes + lane] = 0.0;
  };
  for (Index i = 0, index = 0; i < q - 1; index += q - i, ++i) {
    if (!is_excluded[i]) continue;
    (moments.header() + Moments::kCount).data[lane] += 1.0;
    (moments.origin() + i).data[lane] = 0.0;
    set_lane(moments.offset() + i, 0.0);
    for (Index k = 0, above = i; k < i; ++k, above += q - k)
      set_lane(moments.products() + above, 0.0);
    for (Index j = i; j < q; ++j)
      set_lane(moments.products() + (index + j - i), j == i ? 1.0 : 0.0);
  }
}

// Merges one row, with its weight times `factor`, into `a`.
// `out` may alias `a`. The products of `row_moments` must be zero.
template <class Moments>
GRAMFIT_INLINE void add_row(Moments a, const Row& row, Moments out, Moments row_moments,
                            Vec factor = splat(1.0)) {
  const Index q = a.columns();
  const Vec count = select(row.weight != 0.0, splat(1.0), Vec{});
  if constexpr (kIsDoubleDoubleVec<typename Moments::Scalar>) {
    for (Index j = 0; j < q; ++j) {
      const Vec scale = compute_power_of_four(row.value[j]);
      const Vec inverse = 1.0 / scale;
      row_moments.scales().set(j, scale);
      row_moments.origin().set(j, row.value[j] * inverse);
      row_moments.offset().set(j, {row.low[j] * count * inverse, Vec{}});
    }
    const Vec weight = row.weight / compute_power_of_four(row.weight) * factor;
    row_moments.scales().set(q, compute_power_of_four(row.weight));
    row_moments.header().set(Moments::kCount, count);
    row_moments.header().set(Moments::kMaxWeight, weight);
    row_moments.weight().set(0, {weight, Vec{}});
    merge_lanes(a, row_moments, out);
  } else {
    const Vec weight = row.weight * factor;
    const Vec previous_weight = a.weight()[0];
    const Vec max_weight = a.header()[Moments::kMaxWeight];
    const IntVec is_row_reference = weight > max_weight;
    const Vec fraction =
        select(is_row_reference, previous_weight, weight) / replace_zero(previous_weight + weight);
    const Vec step = select(is_row_reference, -fraction, fraction);
    const Vec joint_weight = fraction * select(is_row_reference, weight, previous_weight);
    out.header().set(Moments::kCount, a.header()[Moments::kCount] + count);
    out.header().set(Moments::kMaxWeight, select(is_row_reference, weight, max_weight));
    out.weight().set(0, previous_weight + weight);
    Vec delta[Moments::kCapacity];
    for (Index j = 0; j < q; ++j) {
      const Vec value = row.value[j];
      const Vec low = row.low[j];
      const Vec origin = a.origin()[j];
      const Vec offset = a.offset()[j];
      delta[j] = (value - origin) + (low - offset);
      out.origin().set(j, select(is_row_reference, value, origin));
      out.offset().set(j, multiply_add(delta[j], step, select(is_row_reference, low, offset)));
    }
    for (Index i = 0, index = 0; i < q; ++i) {
      const Vec weighted_delta = delta[i] * joint_weight;
      for (Index j = i; j < q; ++j, ++index) {
        out.products().set(index, multiply_add(weighted_delta, delta[j], a.products()[index]));
      }
    }
  }
}

// Moves each origin to the mean, so that an outlying origin causes no cancellation in later merges.
template <class Moments>
void recenter(Moments moments) {
  for (Index j = 0; j < moments.columns(); ++j) {
    const Vec origin = moments.origin()[j];
    const Vec mean = origin + get_high(moments.offset()[j]);
    moments.offset().set(j, moments.offset()[j] - subtract<typename Moments::Scalar>(mean, origin));
    moments.origin().set(j, mean);
  }
}

}  // namespace GRAMFIT_TARGET
}  // namespace gramfit::detail::batched
