// The kernels that evaluate a model: cost, gradient and predict.

#include "kernels/blocks.hpp"
#include "kernels/in_place.hpp"

namespace gramfit::detail {
inline namespace GRAMFIT_TARGET {
namespace {

enum class AccessPattern : std::uint8_t { packed, row_major, column_major };

constexpr Index kRowBlockValues = 1024;
constexpr Index kPageValues = 512;
constexpr Index kMinInPlaceVariables = 5;  // with fewer, packing is cheaper
constexpr Index kMinPackedTargets = 3;     // these amortize the packing
constexpr Index kMaxPanelColumns = 512;    // panel columns

AccessPattern select_access_pattern(const Layout& layout, Index output_count) {
  const Index count = layout.variable_count;
  if (count < kMinInPlaceVariables || layout.design_column_count != 1 + count)
    return AccessPattern::packed;
  if (output_count >= kMinPackedTargets && count <= kMaxPanelColumns) return AccessPattern::packed;
  const Type type = layout.columns[0].type;
  if (is_integer(type)) return AccessPattern::packed;
  if (layout.columns[0].run == count) return AccessPattern::row_major;
  for (Index j = 0; j < count; ++j) {
    const Column& column = layout.columns[j];
    if (column.type != type || column.stride != get_item_size(type)) return AccessPattern::packed;
  }
  return AccessPattern::column_major;
}

// Calls work.template operator()<Reader>() with the in-place reader for `pattern`.
template <class Work>
auto dispatch_reader(const Layout& layout, AccessPattern pattern, Work work) {
  const bool is_float32 = layout.columns[0].type == Type::float32;
  if (pattern == AccessPattern::row_major) {
    return is_float32 ? work.template operator()<RowMajorReader<float>>()
                      : work.template operator()<RowMajorReader<double>>();
  }
  return is_float32 ? work.template operator()<ColumnMajorReader<float>>()
                    : work.template operator()<ColumnMajorReader<double>>();
}

GRAMFIT_INLINE void add_model(const double* panel_data, Index stride, Index design_column_count,
                              const double* coefficients, Vec (&values)[kGroup]) {
  // The constant comes last: it is often the largest part.
  for (Index j = design_column_count - 1; j >= 0; --j) {
    const Vec coefficient = splat(coefficients[j]);
    GRAMFIT_UNROLL
    for (Index g = 0; g < kGroup; ++g) {
      values[g] = multiply_add(load(panel_data + j * stride + g * kLanes), coefficient, values[g]);
    }
  }
}

template <class LoadColumn>
GRAMFIT_INLINE void add_products(LoadColumn load_column, const Vec (&values)[kGroup],
                                 double* lanes) {
  Vec even{};
  Vec odd{};
  GRAMFIT_UNROLL
  for (int g = 0; g < kGroup; g += 2) {
    even = multiply_add(load_column(g), values[g], even);
    odd = multiply_add(load_column(g + 1), values[g + 1], odd);
  }
  store(lanes, load(lanes) + (even + odd));
}

GRAMFIT_INLINE auto make_loader(const double* values) {
  return [values](Index g) __attribute__((always_inline)) { return load(values + g * kLanes); };
}

void compute_packed_gradient(const Layout& layout, const WorkspaceSize& workspace,
                             const double* coefficients, bool with_gradient,
                             const RowRange& row_range) {
  const Index design_column_count = layout.design_column_count;
  const Index target_count = layout.target_count;
  const Index count = 1 + target_count * (with_gradient ? 1 + design_column_count : 1);
  double* const lanes = row_range.scratch + (design_column_count + target_count) *
                                                get_panel_stride(workspace.block_rows);
  __builtin_memset(lanes, 0, count * sizeof(Vec));
  for_each_block(layout, workspace, row_range, [&](const Panel& panel, Index, Index rows) {
    const Index stride = panel.stride;
    for (Index row = 0; row < rows; row += kGroupRows) {
      const double* const panel_data = panel.hi + row;
      Vec values[kGroup];
      GRAMFIT_UNROLL
      for (int g = 0; g < kGroup; ++g) values[g] = make_loader(panel_data)(g);
      add_products([&](int g) { return values[g]; }, values, lanes);
      for (Index t = 0; t < target_count; ++t) {
        GRAMFIT_UNROLL
        for (int g = 0; g < kGroup; ++g) values[g] = Vec{};
        add_model(panel_data, stride, design_column_count, coefficients + t * design_column_count,
                  values);
        // Subtract y last, or it would be rounded to the magnitude of terms that cancel.
        GRAMFIT_UNROLL
        for (int g = 0; g < kGroup; ++g)
          values[g] -= make_loader(panel_data + (design_column_count + t) * stride)(g);
        add_products([&](int g) { return values[g]; }, values, lanes + (1 + t) * kLanes);
        double* const gradient_lanes =
            lanes + (1 + target_count + t * design_column_count) * kLanes;
        for (Index j = 0; with_gradient && j < design_column_count; ++j) {
          add_products(make_loader(panel_data + j * stride), values, gradient_lanes + j * kLanes);
        }
      }
    }
  });
  for (Index index = 0; index < count; ++index)
    row_range.sums[index] = sum_lanes(load(lanes + index * kLanes));
}

// Returns the bytes to prefetch per kLanes vectors, when each value is read `reads` times.
Index get_prefetch_bytes(const Layout& layout, Index reads) {
  // The hardware prefetcher handles long rows that are read once.
  if (reads == 1 && layout.variable_count >= kPageValues / 2) return 0;
  return divide_up(Prefetcher::count_bytes(layout, Index{kLanes} * kLanes),
                   round_up(layout.variable_count, kLanes) * reads);
}

// Long blocks stream fastest, but the gradient reads a block twice, so it must fit in cache.
Index get_column_block_rows(const Layout& layout) {
  if (layout.target_count == 0) return 8 * kPageValues;
  return min_index(8 * kPageValues,
                   max_index(2 * kPageValues, 128 * kPageValues / layout.variable_count));
}

template <class Reader>
void compute_gradient_in_place(const Layout& layout, const WorkspaceSize& workspace,
                               const double* coefficients, bool with_gradient,
                               const RowRange& row_range) {
  const Index target_count = layout.target_count;
  const Index design_column_count = layout.design_column_count;
  const Index padded = round_up(layout.variable_count, 8);
  // The targets and weights go through a panel of their own.
  const Layout target_layout{
      layout.columns + layout.variable_count, 0, 1, target_count, layout.weighted, {}, {}};
  const Panel panel{row_range.scratch, nullptr, get_panel_stride(workspace.block_rows)};
  double* const values = panel.hi + (1 + target_count) * panel.stride;
  double* const term_gradients = values + panel.stride;
  const Reader reader(layout, term_gradients + target_count * padded);
  double* const gradient = row_range.sums + 1 + target_count;
  __builtin_memset(term_gradients, 0, target_count * padded * sizeof(double));
  const Index prefetch_bytes = get_prefetch_bytes(layout, target_count * (with_gradient ? 2 : 1));

  Packer<false> packer(target_layout, panel);
  for (Index first = row_range.begin; first < row_range.end; first += workspace.block_rows) {
    const Index rows = min_index(workspace.block_rows, row_range.end - first);
    Prefetcher prefetcher(layout, first + 2 * rows, min_index(first + 3 * rows, row_range.end));
    const Rows block{first, rows, values, prefetcher, prefetch_bytes};
    packer.pack(first, rows, round_up(rows, kLanes), prefetcher, 0);
    for (Index t = 0; t < target_count; ++t) {
      reader.evaluate(block, coefficients + t * design_column_count + 1);
      const Vec constant = splat(coefficients[t * design_column_count]);
      Vec sums[3] = {};
      for (Index row = 0; row < rows; row += kLanes) {
        const Vec root = load(panel.hi + row);
        const Vec model = select(root != 0.0, (load(values + row) + constant) * root, Vec{});
        const Vec residual = model - load(panel.hi + (1 + t) * panel.stride + row);
        store(values + row, residual * root);
        sums[0] += root * root;
        sums[1] += residual * residual;
        sums[2] += residual * root;
      }
      if (t == 0) row_range.sums[0] += sum_lanes(sums[0]);
      row_range.sums[1 + t] += sum_lanes(sums[1]);
      gradient[t * design_column_count] += sum_lanes(sums[2]);
      if (with_gradient) reader.add_gradient(block, term_gradients + t * padded);
    }
  }
  for (Index t = 0; t < target_count; ++t) {
    __builtin_memcpy(gradient + t * design_column_count + 1, term_gradients + t * padded,
                     layout.variable_count * 8);
  }
}

// Writes a vector of predictions. `nan_if_not_finite` stays zero while all of them are finite.
GRAMFIT_INLINE void store_predictions(const Predictions& out, Index row, Index count, Index t,
                                      Vec model, Vec& nan_if_not_finite) {
  const Vec value = multiply_add(model, splat(out.scale[t]), splat(out.shift[t]));
  double* const to = out.data + row * out.row_step + t * out.target_step;
  if (count >= kLanes && out.row_step == 1) {
    nan_if_not_finite += value * 0.0;
    store(to, value);
    return;
  }
  for (Index i = 0; i < min_index(count, kLanes); ++i) {
    nan_if_not_finite[0] += value[i] * 0.0;
    to[i * out.row_step] = value[i];
  }
}

template <class Reader>
Vec predict_in_place(const Layout& layout, const WorkspaceSize& workspace,
                     const double* coefficients, const Predictions out, const RowRange& row_range) {
  double* const values = row_range.scratch;
  const Reader reader(layout, values + get_panel_stride(workspace.block_rows));
  const Index prefetch_bytes = get_prefetch_bytes(layout, out.target_count);
  Vec nan_if_not_finite{};
  for (Index first = row_range.begin; first < row_range.end; first += workspace.block_rows) {
    const Index rows = min_index(workspace.block_rows, row_range.end - first);
    Prefetcher prefetcher(layout, first + 2 * rows, min_index(first + 3 * rows, row_range.end));
    for (Index t = 0; t < out.target_count; ++t) {
      const double* const model = coefficients + t * layout.design_column_count;
      reader.evaluate({first, rows, values, prefetcher, prefetch_bytes}, model + 1);
      for (Index row = 0; row < rows; row += kLanes) {
        store_predictions(out, first + row, rows - row, t, load(values + row) + model[0],
                          nan_if_not_finite);
      }
    }
  }
  return nan_if_not_finite;
}

// Excludes trailing zeros: half of a triangular coefficient matrix, as used for leverages.
GRAMFIT_INLINE Index count_used_columns(const double* model, Index design_column_count) {
  while (design_column_count > 1 && model[design_column_count - 1] == 0) --design_column_count;
  return design_column_count;
}

// Adds 0 * x for every column, so that a skipped non-finite value still gives NaN.
GRAMFIT_INLINE void add_zero_model(const double* panel_data, Index stride,
                                   Index design_column_count, Vec (&values)[kGroup]) {
  for (Index j = 0; j < design_column_count; ++j) {
    GRAMFIT_UNROLL
    for (Index g = 0; g < kGroup; ++g) {
      values[g] = multiply_add(load(panel_data + j * stride + g * kLanes), Vec{}, values[g]);
    }
  }
}

Vec predict_packed(const Layout& layout, const WorkspaceSize& workspace, const double* coefficients,
                   const Predictions out, const RowRange& row_range) {
  Vec nan_if_not_finite{};
  const bool skips_zeros =
      out.target_count >= kMinPackedTargets && coefficients[layout.design_column_count - 1] == 0;
  for_each_block(layout, workspace, row_range, [&](const Panel& panel, Index first, Index rows) {
    for (Index row = 0; row < rows; row += kGroupRows) {
      Vec start[kGroup] = {};
      if (skips_zeros)
        add_zero_model(panel.hi + row, panel.stride, layout.design_column_count, start);
      for (Index t = 0; t < out.target_count; ++t) {
        const double* const model = coefficients + t * layout.design_column_count;
        Vec values[kGroup];
        GRAMFIT_UNROLL
        for (Index g = 0; g < kGroup; ++g) values[g] = start[g];
        add_model(panel.hi + row, panel.stride,
                  skips_zeros ? count_used_columns(model, layout.design_column_count)
                              : layout.design_column_count,
                  model, values);
        GRAMFIT_UNROLL
        for (Index g = 0; g < kGroup; ++g) {
          const Index index = row + g * kLanes;
          if (index < rows)
            store_predictions(out, first + index, rows - index, t, values[g], nan_if_not_finite);
        }
      }
    }
  });
  return nan_if_not_finite;
}

}  // namespace
}  // namespace GRAMFIT_TARGET

template <>
WorkspaceSize get_residual_workspace<kTarget>(const Layout& layout, Index rows,
                                              Index output_count) {
  const Index sums = 1 + layout.target_count * (1 + layout.design_column_count);
  const AccessPattern pattern = select_access_pattern(layout, output_count);
  if (pattern == AccessPattern::packed) {
    const Index panel_width = layout.design_column_count + layout.target_count;
    const Index block_rows = get_block_rows(panel_width, rows);
    return {block_rows, panel_width * get_panel_stride(block_rows) + sums * kLanes,
            round_up(sums, 8)};
  }
  const Index preferred_rows = pattern == AccessPattern::row_major
                                   ? kRowBlockValues / layout.variable_count
                                   : get_column_block_rows(layout);
  const Index block_rows = round_up(max_index(1, min_index(preferred_rows, rows)), 8);
  return {block_rows,
          (2 + layout.target_count) * get_panel_stride(block_rows) +
              layout.target_count * round_up(layout.variable_count, 8) +
              RowMajorReader<double>::get_scratch_size(layout),
          round_up(sums, 8)};
}

template <>
void compute_cost_and_gradient<kTarget>(const Layout& layout, const WorkspaceSize& workspace,
                                        const double* coefficients, bool with_gradient,
                                        const RowRange& row_range) {
  const AccessPattern pattern = select_access_pattern(layout, layout.target_count);
  if (pattern == AccessPattern::packed) {
    compute_packed_gradient(layout, workspace, coefficients, with_gradient, row_range);
    return;
  }
  dispatch_reader(layout, pattern, [&]<class Reader>() {
    compute_gradient_in_place<Reader>(layout, workspace, coefficients, with_gradient, row_range);
  });
}

template <>
void compute_double_double_cost<kTarget>(const Layout& layout, const WorkspaceSize& workspace,
                                         const double* coefficients, const RowRange& row_range) {
  const Index stride = get_panel_stride(workspace.block_rows);
  const Panel panel{row_range.scratch,
                    row_range.scratch + (layout.design_column_count + layout.target_count) * stride,
                    stride};
  const auto value = [&](Index panel_column, Index row) {
    return DoubleDoubleOf<Vec>{load(panel.hi + panel_column * stride + row),
                               load(panel.lo + panel_column * stride + row)};
  };
  Packer<true> packer(layout, panel);
  Prefetcher no_prefetch(layout, 0, 0);
  for (Index first = row_range.begin; first < row_range.end; first += workspace.block_rows) {
    const Index rows = min_index(workspace.block_rows, row_range.end - first);
    packer.pack(first, rows, round_up(rows, kLanes), no_prefetch, 0);
    for (Index t = 0; t < layout.target_count; ++t) {
      Vec squares{};
      for (Index row = 0; row < rows; row += kLanes) {
        DoubleDoubleOf<Vec> residual = value(layout.design_column_count + t, row);
        for (Index j = 0; j < layout.design_column_count; ++j) {
          const double* words = coefficients + 2 * (j * layout.target_count + t);
          residual -= value(j, row) * DoubleDoubleOf<Vec>{splat(words[0]), splat(words[1])};
        }
        squares += residual.hi * residual.hi;
      }
      row_range.sums[t] += sum_lanes(squares);
    }
  }
}

template <>
bool compute_predictions<kTarget>(const Layout& layout, const WorkspaceSize& workspace,
                                  const double* coefficients, const Predictions& out,
                                  const RowRange& row_range) {
  const AccessPattern pattern = select_access_pattern(layout, out.target_count);
  if (pattern == AccessPattern::packed)
    return sum_lanes(predict_packed(layout, workspace, coefficients, out, row_range)) == 0.0;
  return dispatch_reader(layout, pattern, [&]<class Reader>() {
    return sum_lanes(predict_in_place<Reader>(layout, workspace, coefficients, out, row_range)) ==
           0.0;
  });
}

}  // namespace gramfit::detail
