#include "kernels/batched.hpp"

#include "kernels/batched_moments.hpp"
#include "kernels/batched_solve.hpp"
#include "kernels/prefetcher.hpp"

namespace gramfit::detail::batched {
namespace {

constexpr int kMaxUnrolledColumns = 6;

// Calls call(moments) with a view of `scratch` in the precision and column count of `options`.
template <int kColumns = 2, class Call>
GRAMFIT_INLINE void dispatch_moments(const BatchedOptions& options, double* scratch, Call call) {
  if constexpr (kColumns <= kMaxUnrolledColumns) {
    if (options.double_double || options.column_count != kColumns) {
      dispatch_moments<kColumns + 1>(options, scratch, call);
    } else {
      call(CenteredMoments<Vec, kColumns>{scratch, kColumns});
    }
  } else if (options.double_double) {
    call(CenteredMoments<DoubleDoubleVec, 0>{scratch, options.column_count});
  } else {
    call(CenteredMoments<Vec, 0>{scratch, options.column_count});
  }
}

// The rows of kLanes segments, transposed so that row s of all segments forms one vector per
// column.
class SegmentPanel {
 public:
  static Index get_scratch_size(Index columns, Index max_length) {
    return (2 * columns + 3) * max_index(max_length, 1) * kLanes;
  }

  SegmentPanel(const Segments& segments, Index columns, double* scratch)
      : segments_(segments),
        columns_(columns),
        weights_{scratch},
        row_indices_(weights_ + segments.max_length),
        decays_(row_indices_ + segments.max_length),
        values_(decays_ + segments.max_length),
        lows_(values_ + segments.max_length * columns) {
    for (Index j = 0; j < columns; ++j) {
      if (is_integer(segments.columns[j].type)) low_step_ = columns;
    }
    for (Index index = 0; index < max_index(low_step_ * segments.max_length, columns); ++index)
      lows_.set(index, Vec{});
    for (Index j = 0; j < columns; ++j) {
      // A row can span two cache lines. For consecutive rows, the next row loads the second one.
      const bool ends_row =
          j + 1 == columns || !is_near(segments.columns[j], segments.columns[j + 1]);
      if (j == 0 || !is_near(streams_[stream_count_ - 1], segments.columns[j]) ||
          (ends_row && segments.order != nullptr)) {
        add_stream(segments.columns[j]);
      }
    }
    if (segments.weights != nullptr) add_stream(*segments.weights);
  }

  // Prefetches part `step` of the segments from `begin`, to overlap loads with arithmetic.
  GRAMFIT_INLINE void prefetch(Index begin, Index step) const {
    const Index segment = begin + step % kLanes;
    if (segment >= segments_.segment_count) return;
    const Index first = segments_.first[segment] + step / kLanes * kLanes;
    const Index end =
        min_index(segments_.first[segment] + segments_.count[segment], segments_.row_count);
    const Index stop = min_index(first + kLanes, end);
    for (Index index = 0; index < stream_count_; ++index) {
      const Stream stream = streams_[index];
      for (Index position = first; position < stop; position += stream.rows_per_line) {
        const Index row = segments_.order != nullptr ? segments_.order[position] : position;
        __builtin_prefetch(stream.data + row * stream.stride, 0, 2);
      }
    }
  }

  // Packs the segments from index `begin` of `firsts` and `counts`. Returns the maximum length.
  Index pack(Index begin, const Index* firsts, const Index* counts) const {
    IntVec first{};
    IntVec stop{};
    Index steps = 0;
    for (int lane = 0; lane < min_index(kLanes, segments_.segment_count - begin); ++lane) {
      first[lane] = firsts[begin + lane];
      stop[lane] = min_index(first[lane] + counts[begin + lane], segments_.row_count);
      steps = max_index(steps, counts[begin + lane]);
    }
    for (Index step = 0; step < steps; ++step) {
      const IntVec present = (first + step >= 0) & (first + step < stop);
      IntVec rows = (first + step) & present;
      if (has_decay()) {
        Vec factors{};
        GRAMFIT_UNROLL
        for (int lane = 0; lane < kLanes; ++lane)
          factors[lane] = segments_.decay[rows[lane] * segments_.decay_stride];
        decays_.set(step, select(present, factors, splat(1.0)));
      }
      if (segments_.order != nullptr) {
        const IntVec positions = rows;
        GRAMFIT_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) rows[lane] = segments_.order[positions[lane]];
      }
      row_indices_.set(step, load_as<Vec>(&rows));
      weights_.set(step, select(present, splat(1.0), Vec{}));
    }
    for (Index j = 0; j < columns_; ++j) {
      gather(segments_.columns[j], steps, [&](Index step, Vec value, auto... low) {
        values_.set(step * columns_ + j, value);
        (lows_.set(step * columns_ + j, low), ...);
      });
    }
    if (segments_.weights != nullptr) {
      gather(*segments_.weights, steps, [&](Index step, Vec weight, auto... /*low*/) {
        weights_.set(step, select(weights_[step] != 0.0, weight, Vec{}));
      });
    }
    return steps;
  }

  [[nodiscard]] GRAMFIT_INLINE bool has_decay() const { return segments_.decay != nullptr; }
  [[nodiscard]] GRAMFIT_INLINE Vec get_decay(Index step) const { return decays_[step]; }
  [[nodiscard]] GRAMFIT_INLINE Index get_row_index(Index step, int lane) const {
    return load_as<Index>((row_indices_ + step).data + lane);
  }

  // Rows of weight 0 become zeros. An active row with a non-finite value gets a NaN weight.
  [[nodiscard]] GRAMFIT_INLINE Row row(Index step, Index columns) const {
    const Row packed{weights_[step], values_ + step * columns, lows_ + step * low_step_};
    const IntVec is_active = packed.weight != 0.0;
    Vec nan_if_not_finite = packed.weight * 0.0;
    for (Index j = 0; j < columns; ++j) {
      const Vec value = select(is_active, packed.value[j], Vec{});
      packed.value.set(j, value);
      nan_if_not_finite = multiply_add(value, Vec{}, nan_if_not_finite);
    }
    return {packed.weight + nan_if_not_finite, packed.value, packed.low};
  }

 private:
  struct Stream {
    const char* data;
    Index stride;
    Index rows_per_line;
  };

  template <class Earlier>
  static bool is_near(const Earlier& earlier, const Column& column) {
    const auto distance = reinterpret_cast<std::uintptr_t>(column.data) -
                          reinterpret_cast<std::uintptr_t>(earlier.data);
    return earlier.stride == column.stride && distance < kCacheLine;
  }

  void add_stream(const Column& column) {
    const Index size = max_index(1, max_index(column.stride, -column.stride));
    const Index rows = segments_.order != nullptr ? 1 : max_index(1, kCacheLine / size);
    streams_[stream_count_++] = {column.data, column.stride, rows};
  }

  template <class T, class Convert>
  [[nodiscard]] GRAMFIT_INLINE Vec read(const Column& column, Index step, Convert convert) const {
    const double* rows = (row_indices_ + step).data;
    Vec values{};
    GRAMFIT_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      values[lane] = convert(load_as<T>(column.data + load_as<Index>(rows + lane) * column.stride));
    }
    return values;
  }

  // Calls visit(step, values). An integer column passes its low words as a third argument.
  template <class Use>
  GRAMFIT_INLINE void gather(const Column column, Index steps, Use visit) const {
    const auto to_double = [](auto value) { return static_cast<double>(value); };
    if (column.type == Type::float64) {
      for (Index step = 0; step < steps; ++step) visit(step, read<double>(column, step, to_double));
    } else if (column.type == Type::float32) {
      for (Index step = 0; step < steps; ++step) visit(step, read<float>(column, step, to_double));
    } else {
      const auto high_bits = [](Index value) { return static_cast<double>(value & ~kLowBits); };
      const auto low_bits = [](Index value) { return static_cast<double>(value & kLowBits); };
      for (Index step = 0; step < steps; ++step) {
        const Vec high = read<Index>(column, step, high_bits);
        const DoubleDoubleVec words =
            two_sum(select(high < 0.0, high + get_wraparound(column.type), high),
                    read<Index>(column, step, low_bits));
        visit(step, words.hi, words.lo);
      }
    }
  }

  Segments segments_;
  Index columns_;
  VectorArray<Vec> weights_, row_indices_, decays_, values_,
      lows_;            // `row_indices_` holds int64 bits
  Index low_step_ = 0;  // without integer columns, all steps share zeros
  Stream streams_[kMaxColumns + 1]{};
  Index stream_count_ = 0;
};

// The scratch starts with this many CenteredMoments, plus the suffixes of sliding windows.
constexpr Index kWorkingMoments = 3;

// Returns `count` factors from index `begin` in the first lanes, and 1 elsewhere or for null.
GRAMFIT_INLINE Vec load_factors(const double* factors, Index begin, Index count) {
  Vec values = splat(1.0);
  for (int lane = 0; factors != nullptr && lane < count; ++lane)
    values[lane] = factors[begin + lane];
  return values;
}

template <class Moments>
void accumulate_segments(Moments total, const Segments& segments, double* moments_data) {
  const Moments row_moments = total + 1;
  const SegmentPanel panel(segments, total.columns(), (total + kWorkingMoments).data);
  row_moments.clear();
  for (Index begin = 0; begin < segments.segment_count; begin += kLanes) {
    const Index steps = panel.pack(begin, segments.first, segments.count);
    total.clear();
    for (Index step = 0; step < steps; ++step) {
      panel.prefetch(begin + kLanes, step);
      if (panel.has_decay()) decay_moments(total, panel.get_decay(step), total);
      add_row(total, panel.row(step, total.columns()), total, row_moments);
    }
    total.write(moments_data + begin * total.field_count(),
                min_index(kLanes, segments.segment_count - begin));
  }
}

template <class Moments>
void solve_segment_windows(Moments prefix, const BatchedOptions& options, const Segments& segments,
                           const WindowTails& tails, const BatchedResults& results) {
  const Index q = prefix.columns();
  const Moments row_moments = prefix + 1;
  const Moments window_moments = prefix + 2;
  const Moments suffixes = prefix + kWorkingMoments;  // entry s: the suffix rows from step s
  double* solver_scratch = (suffixes + (segments.max_length + 1)).data;
  const BatchedSolver<Moments> solver(options, results, solver_scratch);
  const SegmentPanel panel(segments, q,
                           solver_scratch + BatchedSolver<Moments>::get_scratch_size(q));
  row_moments.clear();
  for (Index begin = 0; begin < segments.segment_count; begin += kLanes) {
    const Index lanes = min_index(kLanes, segments.segment_count - begin);
    const Index suffix_steps = panel.pack(begin, tails.suffix_first, tails.suffix_count);
    (suffixes + suffix_steps).clear();
    Vec factor = splat(1.0);
    for (Index step = suffix_steps - 1; step >= 0; --step) {
      add_row(suffixes + (step + 1), panel.row(step, q), suffixes + step, row_moments, factor);
      if (panel.has_decay()) factor *= panel.get_decay(step);
    }
    if (tails.middle_moments != nullptr) {
      prefix.read(tails.middle_moments + begin * prefix.field_count(), lanes);
    } else {
      prefix.clear();
    }
    factor = load_factors(tails.middle_decay, begin, lanes);
    const Index steps = panel.pack(begin, segments.first, segments.count);
    for (Index step = 0; step < steps; ++step) {
      Index fits[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const bool in_segment = lane < lanes && step < segments.count[begin + lane];
        fits[lane] = in_segment ? panel.get_row_index(step, lane) : -1;
      }
      panel.prefetch(begin + kLanes, step);
      if (panel.has_decay()) decay_moments(prefix, panel.get_decay(step), prefix);
      add_row(prefix, panel.row(step, q), prefix, row_moments);
      if (suffix_steps == 0 && results.excluded == nullptr) {  // the solver then only reads
        solver.solve(prefix, fits);
        continue;
      }
      Moments suffix = suffixes + min_index(step, suffix_steps);
      if (tails.starts != nullptr) {
        Index indices[kLanes]{};
        for (int lane = 0; lane < kLanes; ++lane) {
          if (fits[lane] < 0) continue;
          const Index start = tails.starts[segments.first[begin + lane] + step];
          indices[lane] =
              max_index(0, min_index(start - tails.suffix_first[begin + lane], suffix_steps));
        }
        window_moments.gather(suffixes, indices);
        suffix = window_moments;
      }
      if (panel.has_decay()) {
        factor *= panel.get_decay(step);
        decay_moments(suffix, factor, window_moments);
        suffix = window_moments;
      }
      merge_lanes(prefix, suffix, window_moments);
      solver.solve(window_moments, fits);
    }
  }
}

}  // namespace

template <>
Index get_moments_size<kTarget>(const BatchedOptions& options) {
  Index field_count = 0;
  dispatch_moments(options, nullptr, [&](auto moments) { field_count = moments.field_count(); });
  return field_count;
}

template <>
Index get_scratch_size<kTarget>(const BatchedOptions& options, Index max_length, bool is_sliding) {
  const Index moments_count = kWorkingMoments + (is_sliding ? max_length + 1 : 0);
  return moments_count * get_moments_size<kTarget>(options) * kLanes +
         BatchedSolver<CenteredMoments<DoubleDoubleVec, 0>>::get_scratch_size(
             options.column_count) +
         SegmentPanel::get_scratch_size(options.column_count, max_length);
}

template <>
void compute_segment_moments<kTarget>(const BatchedOptions& options, const Segments& segments,
                                      double* moments_data, double* scratch) {
  dispatch_moments(options, scratch,
                   [&](auto total) { accumulate_segments(total, segments, moments_data); });
}

template <>
void merge_moments<kTarget>(const BatchedOptions& options, Index count, const double* left,
                            const double* right, const double* left_decay, double* moments_data,
                            double* scratch) {
  dispatch_moments(options, scratch, [&](auto a) {
    const auto b = a + 1;
    for (Index begin = 0; begin < count; begin += kLanes) {
      const Index lanes = min_index(kLanes, count - begin);
      a.read(left + begin * a.field_count(), lanes);
      b.read(right + begin * a.field_count(), lanes);
      if (left_decay != nullptr) decay_moments(a, load_factors(left_decay, begin, lanes), a);
      merge_lanes(a, b, a);
      recenter(a);
      a.write(moments_data + begin * a.field_count(), lanes);
    }
  });
}

template <>
void solve_moments<kTarget>(const BatchedOptions& options, Index count, const double* moments_data,
                            const Index* fits, const BatchedResults& results, double* scratch) {
  dispatch_moments(options, scratch, [&](auto moments) {
    const BatchedSolver<decltype(moments)> solver(options, results,
                                                  (moments + kWorkingMoments).data);
    for (Index begin = 0; begin < count; begin += kLanes) {
      const Index lanes = min_index(kLanes, count - begin);
      Index rows[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) rows[lane] = lane < lanes ? fits[begin + lane] : -1;
      moments.read(moments_data + begin * moments.field_count(), lanes);
      solver.solve(moments, rows);
    }
  });
}

template <>
void solve_windows<kTarget>(const BatchedOptions& options, const Segments& segments,
                            const WindowTails& tails, const BatchedResults& results,
                            double* scratch) {
  dispatch_moments(options, scratch, [&](auto prefix) {
    solve_segment_windows(prefix, options, segments, tails, results);
  });
}

}  // namespace gramfit::detail::batched
