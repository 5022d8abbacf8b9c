#include "core/passes.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <limits>
#include <numbers>

#include "core/transformed_layout.hpp"
#include "runtime/dispatch.hpp"

namespace gramfit::detail {
namespace {

// Returns the approximate multiply-adds per nanosecond of one core. Costs are in multiply-adds.
constexpr Index get_throughput(Isa isa) {
  return isa == Isa::avx512 ? 50 : isa == Isa::avx2 ? 22 : 6;
}

constexpr Index kValueCost = 16;                    // to read and pack one value
constexpr Index kMinTaskNanoseconds = 20'000;       // amortizes waking a thread
constexpr Index kMaxTaskNanoseconds = 400'000'000;  // bounds the latency of Ctrl-C
constexpr Index kTargetTaskCount = 64;              // enough to balance the threads
constexpr Index kMaxBlocksPerTask = 128;            // bounds the float64 rounding error
constexpr Index kDoubleDoubleCost = 3;

// Splits rows into ranges that depend only on the shape, never on the thread count.
class RowPartition {
 public:
  // `min_rows` amortizes the cost of merging the sums of a range.
  RowPartition(Isa isa, Index rows, Index row_cost, const WorkspaceSize& workspace, Index min_rows)
      : rows_(rows), scratch_(workspace.scratch) {
    const Index task_count = std::min(
        {kTargetTaskCount, rows / divide_up(kMinTaskNanoseconds * get_throughput(isa), row_cost),
         std::max<Index>(2, rows / min_rows)});
    const auto task_multiple =
        static_cast<Index>(std::bit_floor(static_cast<std::uint64_t>(task_count | 1)));
    const Index max_rows =
        std::clamp(kMaxTaskNanoseconds * get_throughput(isa) / row_cost, workspace.block_rows,
                   kMaxBlocksPerTask * workspace.block_rows);
    step_ = round_up(divide_up(rows, round_up(divide_up(rows, max_rows), task_multiple)), 64);
  }

  [[nodiscard]] Index count() const { return divide_up(rows_, step_); }

  template <class Work>
  void run(Index task, double* sums, const Work& work) const {
    const Scratch scratch(scratch_);
    work(RowRange{task * step_, std::min(rows_, (task + 1) * step_), scratch.data(), sums});
  }

 private:
  Index rows_;
  Index scratch_;
  Index step_;
};

// Adds the sums of all ranges in double-double. Calls `observe` on each, and `finish` on the total.
template <Isa isa, class Work, class Observe, class Finish>
void reduce_row_ranges(const RowPartition& partition, Index size, bool double_double,
                       const Context& context, const Work& work, const Observe& observe,
                       const Finish& finish) {
  const bool is_single_task = partition.count() == 1;
  const Index total_size = is_single_task && !double_double ? size : 2 * size;
  const Scratch total(total_size);
  std::fill_n(total.data(), total_size, 0.0);
  if (is_single_task) {
    partition.run(0, total.data(), work);
    observe(total.data());
  } else {
    ordered_reduce(
        partition.count(), double_double ? 2 * size : size, context,
        [&](Index task, double* sums) { partition.run(task, sums, work); },
        [&](const double* sums) {
          observe(sums);
          add_sums<isa>(size, total.data(), sums, double_double);
        });
  }
  finish(total.data());
}

Index estimate_evaluation_cost(const Layout& layout, Index output_count) {
  return (layout.design_column_count + output_count) * kValueCost +
         4 * layout.design_column_count * output_count;
}

}  // namespace

template <class Scalar>
MomentMatrix<Scalar> compute_moment_matrix(const RowBlock& row_block,
                                           const ColumnTransform& transform,
                                           const Context& context) {
  constexpr bool kDoubleDouble = kIsDoubleDouble<Scalar>;
  const TransformedLayout view(row_block, transform);
  const Layout& layout = view.layout;
  const Index panel_width = layout.design_column_count + layout.target_count;
  MomentMatrix<Scalar> result{transform,
                              Matrix<Scalar>(layout.design_column_count, panel_width),
                              Matrix<Scalar>(1, layout.target_count),
                              0,
                              0.0,
                              {}};
  if (row_block.rows == 0) return result;
  const Index pairs =
      layout.design_column_count * (layout.design_column_count / 2 + layout.target_count);
  const Index row_cost = (kDoubleDouble ? kDoubleDoubleCost : 1) * pairs + panel_width * kValueCost;
  dispatch([&]<Isa isa>() {
    const WorkspaceSize workspace =
        get_moments_workspace<isa>(layout, row_block.rows, kDoubleDouble);
    reduce_row_ranges<isa>(
        RowPartition(isa, row_block.rows, row_cost, workspace,
                     std::max<Index>(256, 4 * layout.design_column_count)),
        workspace.sums, kDoubleDouble, context,
        [&](const RowRange& row_range) {
          compute_moments<isa>(layout, workspace, kDoubleDouble, row_range);
        },
        [&](const double* sums) {
          result.rows += static_cast<Index>(sums[kRowCount]);
          result.max_weight = std::max(result.max_weight, sums[kMaxWeight]);
        },
        [&](const double* total) {
          result.log_weights = total[kLogWeights] + static_cast<double>(result.rows) *
                                                        transform.weight_exponent *
                                                        std::numbers::ln2;
          unpack_moments<isa>(layout, workspace, kDoubleDouble, total, result.products.data(),
                              result.squares.data());
        });
  });
  return result;
}

template MomentMatrix<double> compute_moment_matrix(const RowBlock&, const ColumnTransform&,
                                                    const Context&);
template MomentMatrix<DoubleDouble> compute_moment_matrix(const RowBlock&, const ColumnTransform&,
                                                          const Context&);

ResidualSums compute_residual_sums(const RowBlock& row_block, const ColumnTransform& transform,
                                   const Matrix<double>& coefficients, bool with_gradient,
                                   const Context& context) {
  const TransformedLayout view(row_block, transform);
  const Layout& layout = view.layout;
  const Index target_count = layout.target_count;
  ResidualSums result{std::vector<double>(target_count),
                      Matrix<double>(layout.design_column_count, target_count)};
  if (row_block.rows == 0) return result;
  const Matrix<double> by_target = coefficients.transposed();
  dispatch([&]<Isa isa>() {
    const WorkspaceSize workspace =
        get_residual_workspace<isa>(layout, row_block.rows, target_count);
    reduce_row_ranges<isa>(
        RowPartition(isa, row_block.rows, estimate_evaluation_cost(layout, target_count), workspace,
                     std::max<Index>(64, 2 * workspace.block_rows)),
        workspace.sums, false, context,
        [&](const RowRange& row_range) {
          compute_cost_and_gradient<isa>(layout, workspace, by_target.data(), with_gradient,
                                         row_range);
        },
        [](const double* /*sums*/) {},
        [&](const double* total) {
          result.weight = total[0];
          std::copy_n(total + 1, target_count, result.squares.begin());
          for (Index t = 0; t < target_count; ++t) {
            const double* gradient = total + 1 + target_count + t * layout.design_column_count;
            for (Index j = 0; j < layout.design_column_count; ++j)
              result.gradient(j, t) = gradient[j];
          }
        });
  });
  return result;
}

std::vector<double> compute_double_double_residuals(const RowBlock& row_block,
                                                    const ColumnTransform& transform,
                                                    const Matrix<DoubleDouble>& coefficients,
                                                    const Context& context) {
  const TransformedLayout view(row_block, transform);
  const Layout& layout = view.layout;
  std::vector<double> squares(layout.target_count);
  dispatch([&]<Isa isa>() {
    WorkspaceSize workspace = get_moments_workspace<isa>(layout, row_block.rows, true);
    workspace.sums = round_up(layout.target_count, 8);
    reduce_row_ranges<isa>(
        RowPartition(isa, row_block.rows,
                     kDoubleDoubleCost * estimate_evaluation_cost(layout, layout.target_count),
                     workspace, 64),
        workspace.sums, false, context,
        [&](const RowRange& row_range) {
          compute_double_double_cost<isa>(layout, workspace, coefficients.data(), row_range);
        },
        [](const double* /*sums*/) {},
        [&](const double* total) { std::copy_n(total, layout.target_count, squares.begin()); });
  });
  return squares;
}

bool write_predictions(const RowBlock& row_block, const ColumnTransform& transform,
                       const Matrix<double>& coefficients, double* out, Index row_step,
                       Index target_step, const Context& context) {
  if (row_block.rows == 0) return true;
  const TransformedLayout view(row_block, transform, true);
  const Index target_count = transform.target_count();
  const Matrix<double> by_target = coefficients.transposed();
  std::vector<double> scale(target_count);
  for (Index t = 0; t < target_count; ++t)
    scale[t] = scale_by_power_of_two(1.0, transform.target_exponent(t));
  const Predictions predictions{out,          row_step,
                                target_step,  target_count,
                                scale.data(), transform.shift.data() + transform.variable_count()};
  std::atomic<bool> finite = true;
  dispatch([&]<Isa isa>() {
    const WorkspaceSize workspace =
        get_residual_workspace<isa>(view.layout, row_block.rows, target_count);
    const RowPartition partition(isa, row_block.rows,
                                 estimate_evaluation_cost(view.layout, target_count), workspace,
                                 std::max<Index>(64, workspace.block_rows));
    parallel_for(partition.count(), context, [&](Index task) {
      partition.run(task, nullptr, [&](const RowRange& row_range) {
        if (!compute_predictions<isa>(view.layout, workspace, by_target.data(), predictions,
                                      row_range)) {
          finite = false;
        }
      });
    });
  });
  return finite;
}

ColumnRange compute_column_ranges(const RowBlock& row_block, const Context& context) {
  const Index width = row_block.width();
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  ColumnRange result{std::vector<double>(width, kInfinity), std::vector<double>(width, -kInfinity)};
  if (row_block.rows == 0) return result;
  const TransformedLayout view(
      row_block, ColumnTransform::make_identity(PolynomialTerms(row_block.variable_count),
                                                row_block.target_count()));
  dispatch([&]<Isa isa>() {
    const WorkspaceSize workspace = get_column_range_workspace<isa>(view.layout, row_block.rows);
    const RowPartition partition(isa, row_block.rows, estimate_evaluation_cost(view.layout, 0),
                                 workspace, 256);
    const auto work = [&](const RowRange& row_range) {
      compute_column_range<isa>(view.layout, workspace, row_range);
    };
    ordered_reduce(
        partition.count(), workspace.sums, context,
        [&](Index task, double* sums) { partition.run(task, sums, work); },
        [&](const double* sums) {
          for (Index j = 0; j < width; ++j) {
            result.minimum[j] = std::min(result.minimum[j], sums[j]);
            result.maximum[j] = std::max(result.maximum[j], sums[width + j]);
          }
        });
  });
  return result;
}

}  // namespace gramfit::detail
