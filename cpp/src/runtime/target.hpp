#pragma once

// Kernel sources are compiled once per instruction set. Their inline functions are in a namespace
// named after the set, so that the linker cannot resolve a portable call to an AVX definition. For
// the same reason, kernel sources call no inline function of the standard library.
#ifndef GRAMFIT_TARGET
#define GRAMFIT_TARGET portable
#endif

#define GRAMFIT_INLINE inline __attribute__((always_inline))
#define GRAMFIT_UNROLL _Pragma("GCC unroll 32")

#if defined(__FMA__) || defined(__aarch64__)
#define GRAMFIT_HAS_FMA 1
#else
#define GRAMFIT_HAS_FMA 0
#endif

#include <cstdint>

namespace gramfit::detail {

using Index = std::int64_t;

enum class Isa : std::uint8_t { portable, avx2, avx512 };

inline namespace GRAMFIT_TARGET {

constexpr Isa kTarget = Isa::GRAMFIT_TARGET;

constexpr Index min_index(Index a, Index b) { return a < b ? a : b; }
constexpr Index max_index(Index a, Index b) { return a > b ? a : b; }
constexpr Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return divide_up(a, b) * b; }

}  // namespace GRAMFIT_TARGET
}  // namespace gramfit::detail
