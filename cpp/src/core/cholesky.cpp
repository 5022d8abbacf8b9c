#include "core/cholesky.hpp"

#include <algorithm>
#include <atomic>
#include <thread>

#include "kernels/kernels.hpp"
#include "runtime/dispatch.hpp"

namespace gramfit::detail {
namespace {

constexpr Index kMinThreadedWork = 4'000'000;  // size³, or size² times the right-hand sides

template <class Scalar>
void store_entry(const Strip& strip, Index index, Scalar value) {
  strip.hi[index] = to_float64(value);
  if constexpr (kIsDoubleDouble<Scalar>) strip.lo[index] = value.lo;
}

template <class Scalar>
Scalar load_entry(const Strip& strip, Index index) {
  if constexpr (kIsDoubleDouble<Scalar>) {
    return {strip.hi[index], strip.lo[index]};
  } else {
    return strip.hi[index];
  }
}

template <class Scalar>
Strip make_zero_strip(double* buffer, Index size) {
  std::fill_n(buffer, kIsDoubleDouble<Scalar> ? 2 * size : size, 0.0);
  return {buffer, kIsDoubleDouble<Scalar> ? buffer + size : nullptr};
}

template <class Scalar, class Work>
void for_each_strip(Index strips, Index work_size, const Context& context, const Work& work) {
  if (work_size * (kIsDoubleDouble<Scalar> ? 8 : 1) >= kMinThreadedWork) {
    parallel_for(strips, context, work);
    return;
  }
  for (Index strip = 0; strip < strips; ++strip) work(strip);
}

}  // namespace

// Each strip of columns is one task. It depends on the earlier strips, whose tasks start first.
template <class Scalar>
Matrix<Scalar> factorize_cholesky(const Matrix<Scalar>& gram,
                                  const std::vector<double>& pivot_tolerance,
                                  const Context& context) {
  constexpr Index kWords = kIsDoubleDouble<Scalar> ? 2 : 1;
  const Index size = gram.rows();
  Matrix<Scalar> upper(size, size);
  dispatch([&]<Isa isa>() {
    const Index width = get_strip_width<isa>(kIsDoubleDouble<Scalar>, true);
    const Index strips = divide_up(size, width);
    const Index block = width * width;
    const auto get_offset = [&](Index strip) { return kWords * block * strip * (strip + 1) / 2; };
    const Scratch buffer(get_offset(strips) + 2 * size);
    double* const inverse = buffer.data() + get_offset(strips);
    std::atomic<Index> finished = 0;

    for_each_strip<Scalar>(strips, size * size * size, context, [&](Index strip_index) {
      const Index first = strip_index * width;
      const Index end = std::min(size, first + width);
      const Strip strip = make_zero_strip<Scalar>(buffer.data() + get_offset(strip_index),
                                                  (strip_index + 1) * block);
      for (Index i = 0; i < end; ++i) {
        for (Index j = first; j < end; ++j) store_entry(strip, i * width + j - first, gram(i, j));
      }
      for (Index earlier_index = 0; earlier_index < strip_index; ++earlier_index) {
        while (finished.load(std::memory_order_acquire) <= earlier_index) std::this_thread::yield();
        const double* hi = buffer.data() + get_offset(earlier_index);
        const Triangle earlier{hi, kWords == 2 ? hi + (earlier_index + 1) * block : nullptr, width,
                               1};
        substitute<isa>(earlier, inverse, earlier_index * width, (earlier_index + 1) * width, strip,
                        true);
      }
      factorize_diagonal_block<isa>(pivot_tolerance.data(), inverse, first, end, strip);
      finished.store(strip_index + 1, std::memory_order_release);
      for (Index i = 0; i < end; ++i) {
        for (Index j = std::max(i, first); j < end; ++j) {
          upper(i, j) = load_entry<Scalar>(strip, i * width + j - first);
        }
      }
    });
  });
  return upper;
}

// Back substitution is forward substitution with the rows and columns read from the end.
template <class Scalar>
Matrix<Scalar> solve_triangular(const Matrix<Scalar>& upper, Matrix<Scalar> right_hand_side,
                                bool transposed, const Context& context) {
  constexpr Index kWords = kIsDoubleDouble<Scalar> ? 2 : 1;
  const Index size = upper.rows();
  if (size == 0) return right_hand_side;
  const auto get_row = [&](Index i) { return transposed ? i : size - 1 - i; };
  const double* corner = upper.data() + kWords * get_row(0) * (size + 1);
  const Triangle triangle{corner, kWords == 2 ? corner + 1 : nullptr,
                          transposed ? kWords * size : -kWords,
                          transposed ? kWords : -kWords * size};
  Matrix<DoubleDouble> inverse(size, 1);
  for (Index i = 0; i < size; ++i) {
    const Scalar pivot = upper(get_row(i), get_row(i));
    if (to_float64(pivot) != 0.0)
      inverse(i, 0) = to_double_double(convert_precision<Scalar>(1.0) / pivot);
  }
  dispatch([&]<Isa isa>() {
    const Index width = get_strip_width<isa>(kIsDoubleDouble<Scalar>, false);
    const Index padded = round_up(size, kStripPadding) * width;
    const Index strips = divide_up(right_hand_side.cols(), width);
    for_each_strip<Scalar>(
        strips, size * size * right_hand_side.cols(), context, [&](Index strip_index) {
          const Scratch buffer(kWords * padded);
          const Strip strip = make_zero_strip<Scalar>(buffer.data(), padded);
          const Index first = strip_index * width;
          const Index count = std::min(width, right_hand_side.cols() - first);
          for (Index i = 0; i < size; ++i) {
            for (Index j = 0; j < count; ++j)
              store_entry(strip, i * width + j, right_hand_side(get_row(i), first + j));
          }
          substitute<isa>(triangle, inverse.data(), 0, size, strip, false);
          for (Index i = 0; i < size; ++i) {
            for (Index j = 0; j < count; ++j)
              right_hand_side(get_row(i), first + j) = load_entry<Scalar>(strip, i * width + j);
          }
        });
  });
  return right_hand_side;
}

template Matrix<double> factorize_cholesky(const Matrix<double>&, const std::vector<double>&,
                                           const Context&);
template Matrix<DoubleDouble> factorize_cholesky(const Matrix<DoubleDouble>&,
                                                 const std::vector<double>&, const Context&);
template Matrix<double> solve_triangular(const Matrix<double>&, Matrix<double>, bool,
                                         const Context&);
template Matrix<DoubleDouble> solve_triangular(const Matrix<DoubleDouble>&, Matrix<DoubleDouble>,
                                               bool, const Context&);

}  // namespace gramfit::detail
