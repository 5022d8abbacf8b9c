#pragma once

#include <utility>

#include "runtime/target.hpp"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace gramfit::detail {
inline namespace GRAMFIT_TARGET {

constexpr int kLanes = kTarget == Isa::avx512 ? 8 : kTarget == Isa::avx2 ? 4 : 2;
constexpr int kRegisters = kTarget == Isa::avx512 ? 32 : 16;

using Vec = double __attribute__((vector_size(kLanes * 8)));
using FloatVec = float __attribute__((vector_size(kLanes * 4)));
using IntVec = decltype(Vec{} < Vec{});

// GCC unrolls a loop of known length whatever a pragma says, and then spills the sums.
GRAMFIT_INLINE Index hide_from_optimizer(Index value) {
  __asm__("" : "+r"(value));
  return value;
}

template <class V>
GRAMFIT_INLINE V load_as(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

GRAMFIT_INLINE Vec load(const double* from) { return load_as<Vec>(from); }
GRAMFIT_INLINE Vec splat(double value) { return value - Vec{}; }

// Unlike memcpy, this tells the compiler that nothing but doubles can change.
GRAMFIT_INLINE void store(double* to, Vec value) {
  typedef double Unaligned  // NOLINT(modernize-use-using): Clang ignores `aligned` on an alias
      __attribute__((vector_size(kLanes * 8), aligned(8)));
  *reinterpret_cast<Unaligned*>(to) = value;
}

GRAMFIT_INLINE Vec load(const float* from) {
#if defined(__AVX512F__)
  if constexpr (kLanes == 8) return _mm512_maskz_cvtps_pd(0xff, _mm256_loadu_ps(from));
#elif defined(__AVX2__)
  if constexpr (kLanes == 4) return _mm256_cvtps_pd(_mm_loadu_ps(from));
#endif
  return __builtin_convertvector(load_as<FloatVec>(from), Vec);
}

GRAMFIT_INLINE IntVec first_lanes(Index count) {
  IntVec lanes{};
  GRAMFIT_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes < count;
}

// The first `count` values and then zeros. Memory beyond them is not touched.
template <class T>
GRAMFIT_INLINE Vec load_first(const T* from, Index count) {
#if defined(__AVX512F__)
  const auto mask = static_cast<__mmask8>((1U << count) - 1);
  if constexpr (sizeof(T) == 8) {
    return _mm512_maskz_loadu_pd(mask, from);
  } else {
    return _mm512_maskz_cvtps_pd(0xff, _mm256_maskz_loadu_ps(mask, from));
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 8) {
    return _mm256_maskload_pd(from, reinterpret_cast<__m256i>(first_lanes(count)));
  } else {
    const __m128i mask =
        _mm_cmpgt_epi32(_mm_set1_epi32(static_cast<int>(count)), _mm_setr_epi32(0, 1, 2, 3));
    return _mm256_cvtps_pd(_mm_maskload_ps(from, mask));
  }
#else
  Vec value{};
  for (Index lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
#endif
}

// a * b + c, with one rounding only where GRAMFIT_HAS_FMA.
GRAMFIT_INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_pd(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f64(c, a, b);
#else
  return a * b + c;
#endif
}

GRAMFIT_INLINE Vec square_root(Vec a) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_pd(0xff, a);
#elif defined(__AVX2__)
  return _mm256_sqrt_pd(a);
#else
  return Vec{__builtin_sqrt(a[0]), __builtin_sqrt(a[1])};
#endif
}

GRAMFIT_INLINE Vec select(IntVec mask, Vec if_true, Vec if_false) {
  return mask ? if_true : if_false;
}

GRAMFIT_INLINE bool any(IntVec mask) {
  std::int64_t bits = 0;
  GRAMFIT_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) bits |= mask[lane];
  return bits != 0;
}

// For each pair of adjacent groups of Step lanes: the first (or second) of a, then that of b.
template <int Step, bool Second, int... Lane>
GRAMFIT_INLINE Vec interleave_lanes(Vec a, Vec b, std::integer_sequence<int, Lane...> /*lanes*/) {
  constexpr int kFromA = Second ? Step : 0;
  constexpr int kFromB = kLanes + kFromA - Step;
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (Lane + ((Lane & Step) != 0 ? kFromB : kFromA))...);
#else
  return __builtin_shuffle(a, b, IntVec{(Lane + ((Lane & Step) != 0 ? kFromB : kFromA))...});
#endif
}

template <int Step, bool Second>
GRAMFIT_INLINE Vec interleave(Vec a, Vec b) {
  return interleave_lanes<Step, Second>(a, b, std::make_integer_sequence<int, kLanes>{});
}

template <int Step = 1>
GRAMFIT_INLINE void transpose(Vec (&rows)[kLanes]) {
  if constexpr (Step < kLanes) {
    GRAMFIT_UNROLL
    for (int row = 0; row < kLanes; ++row) {
      if ((row & Step) != 0) continue;
      const Vec a = rows[row];
      const Vec b = rows[row | Step];
      rows[row] = interleave<Step, false>(a, b);
      rows[row | Step] = interleave<Step, true>(a, b);
    }
    transpose<2 * Step>(rows);
  }
}

// Lane i is the sum of the lanes of values[First + i], or zero past the array's end.
template <int First, int Span = kLanes, int Count>
GRAMFIT_INLINE Vec sum_each(const Vec (&values)[Count]) {
  if constexpr (First >= Count) {
    return Vec{};
  } else if constexpr (Span == 1) {
    return values[First];
  } else {
    const Vec a = sum_each<First, Span / 2>(values);
    const Vec b = sum_each<First + Span / 2, Span / 2>(values);
    return interleave<Span / 2, false>(a, b) + interleave<Span / 2, true>(a, b);
  }
}

GRAMFIT_INLINE double sum_lanes(Vec value) {
  const Vec values[1] = {value};
  return sum_each<0>(values)[0];
}

}  // namespace GRAMFIT_TARGET
}  // namespace gramfit::detail
