#include "kernels/effects.hpp"

#include "kernels/simd.hpp"

namespace gramfit::detail {
inline namespace GRAMFIT_TARGET {
namespace {

constexpr int kChunkLanes = kTarget == Isa::portable ? 2 : kSchurLanes;
constexpr Index kMaxColumns = 3 * kSchurLanes;
constexpr Index kPrefetchCells = 24;
constexpr Index kMaxCachedValues = Index{1} << 16;

typedef double Chunk  // NOLINT(modernize-use-using): Clang ignores `aligned` on an alias
    __attribute__((vector_size(kChunkLanes * 8), aligned(8)));

// Handles kColumns columns from `first`. kEffects is the effect count, or 0 for any.
template <int kColumns, int kEffects, bool kWeighted>
void apply_to_columns(const CellGroups& groups, const SchurOperands& operands, Index first,
                      Index begin, Index end) {
  constexpr int kChunks = kColumns / kChunkLanes;
  const Index effect_count = kEffects != 0 ? kEffects : groups.effect_count;
  const Index stride = operands.stride;
  const Index width = min_index(kColumns, operands.width - first);
  const Index last_cell = groups.offsets[groups.group_count] - 1;
  const bool prefetches = groups.level_count * stride > kMaxCachedValues;
  const double* const values = operands.values + first;
  double* const products = operands.products + first;
  const std::int32_t* const levels = groups.levels;
  const double* const weights = groups.weights;

  const auto add_values = [&](Index cell, Chunk* total) __attribute__((always_inline)) {
    for (Index effect = 0; effect < effect_count; ++effect) {
      const auto* row =
          reinterpret_cast<const Chunk*>(values + levels[cell * effect_count + effect] * stride);
      GRAMFIT_UNROLL
      for (int k = 0; k < kChunks; ++k) total[k] += row[k];
    }
  };

  for (Index group = begin; group < end; ++group) {
    const Index start = groups.offsets[group];
    const Index stop = groups.offsets[group + 1];
    Chunk group_value[kChunks] = {};
    double group_weight = kWeighted ? 0.0 : static_cast<double>(stop - start);
    for (Index cell = start; cell < stop; ++cell) {
      if (prefetches) {
        const Index next = levels[min_index(cell + kPrefetchCells, last_cell) * effect_count];
        __builtin_prefetch(values + next * stride);
        __builtin_prefetch(values + next * stride + kColumns - 1);
        __builtin_prefetch(products + next * stride);
        __builtin_prefetch(products + next * stride + kColumns - 1);
      }
      const double weight = kWeighted ? weights[cell] : 1.0;
      Chunk total[kChunks];
      GRAMFIT_UNROLL
      for (int k = 0; k < kChunks; ++k) total[k] = -Chunk{};  // adding to -0 compiles to nothing
      add_values(cell, total);
      GRAMFIT_UNROLL
      for (int k = 0; k < kChunks; ++k) group_value[k] -= weight * total[k];
      if (kWeighted) group_weight += weight;
    }
    const double inverse = start < stop ? 1.0 / group_weight : 0.0;
    if (operands.group_sums != nullptr) {
      double buffer[kColumns];
      __builtin_memcpy(buffer, group_value, sizeof buffer);
      const Index offset = group * operands.width + first;
      for (Index j = 0; j < width; ++j) {
        buffer[j] = (buffer[j] + operands.group_sums[offset + j]) * inverse;
        operands.group_values[offset + j] = buffer[j];
      }
      __builtin_memcpy(group_value, buffer, sizeof buffer);
    } else {
      GRAMFIT_UNROLL
      for (int k = 0; k < kChunks; ++k) group_value[k] *= inverse;
    }
    for (Index cell = start; cell < stop; ++cell) {
      const double weight = kWeighted ? weights[cell] : 1.0;
      Chunk total[kChunks];
      GRAMFIT_UNROLL
      for (int k = 0; k < kChunks; ++k) total[k] = group_value[k];
      add_values(cell, total);
      GRAMFIT_UNROLL
      for (int k = 0; k < kChunks; ++k) total[k] *= weight;
      for (Index effect = 0; effect < effect_count; ++effect) {
        auto* row =
            reinterpret_cast<Chunk*>(products + levels[cell * effect_count + effect] * stride);
        GRAMFIT_UNROLL
        for (int k = 0; k < kChunks; ++k) row[k] += total[k];
      }
    }
  }
}

template <int kColumns, bool kWeighted>
void apply_to_effects(const CellGroups& groups, const SchurOperands& operands, Index first,
                      Index begin, Index end) {
  const auto apply = groups.effect_count == 1   ? apply_to_columns<kColumns, 1, kWeighted>
                     : groups.effect_count == 2 ? apply_to_columns<kColumns, 2, kWeighted>
                                                : apply_to_columns<kColumns, 0, kWeighted>;
  apply(groups, operands, first, begin, end);
}

template <int kColumns>
void apply_with_weights(const CellGroups& groups, const SchurOperands& operands, Index first,
                        Index begin, Index end) {
  const auto apply = groups.weights != nullptr ? apply_to_effects<kColumns, true>
                                               : apply_to_effects<kColumns, false>;
  apply(groups, operands, first, begin, end);
}

}  // namespace
}  // namespace GRAMFIT_TARGET

template <>
void subtract_tile<kTarget>(const double* const* inputs, Index width, Index count,
                            const TileEffect* effects, Index effect_count, double* output,
                            Index output_stride) {
  const Index vector_rows = width >= kLanes ? count / kLanes * kLanes : 0;
  for (Index next = 0; next < width && vector_rows > 0; next += kLanes) {
    const Index j = min_index(next, width - kLanes);  // the last columns overlap the previous ones
    for (Index i = 0; i < vector_rows; i += kLanes) {
      Vec totals[kLanes] = {};
      for (const TileEffect* effect = effects; effect != effects + effect_count; ++effect) {
        const double* const values = effect->values + j;
        const Index* const offsets = effect->offsets + i;
        GRAMFIT_UNROLL
        for (int row = 0; row < kLanes; ++row) totals[row] += load(values + offsets[row]);
        if (!effect->prefetches) continue;
        GRAMFIT_UNROLL
        for (int row = 0; row < kLanes; ++row) {
          __builtin_prefetch(values + offsets[kEffectTileRows + row] + (j > 0 ? kLanes - 1 : 0));
        }
      }
      transpose(totals);
      GRAMFIT_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        const double* const input = inputs[j + lane] + i;
        __builtin_prefetch(input + kEffectTileRows);
        double* const to = output + (j + lane) * output_stride + i;
        __builtin_prefetch(to + kEffectTileRows);
        store(to, load(input) - totals[lane]);
      }
    }
  }
  for (Index j = 0; j < width && vector_rows < count; ++j) {
    for (Index i = vector_rows; i < count; ++i) {
      double total = 0.0;
      for (Index e = 0; e < effect_count; ++e)
        total += effects[e].values[effects[e].offsets[i] + j];
      output[j * output_stride + i] = inputs[j][i] - total;
    }
  }
}

template <>
void apply_schur<kTarget>(const CellGroups& groups, const SchurOperands& operands, Index begin,
                          Index end) {
  for (Index first = 0; first < operands.stride; first += kMaxColumns) {
    const Index count = operands.stride - first;
    const auto apply = count == kSchurLanes       ? apply_with_weights<kSchurLanes>
                       : count == 2 * kSchurLanes ? apply_with_weights<2 * kSchurLanes>
                                                  : apply_with_weights<kMaxColumns>;
    apply(groups, operands, first, begin, end);
  }
}

}  // namespace gramfit::detail
