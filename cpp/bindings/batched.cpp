#include "kernels/batched.hpp"

#include <algorithm>
#include <numeric>
#include <vector>

#include "convert.hpp"
#include "core/row_sorting.hpp"
#include "runtime/dispatch.hpp"
#include "runtime/memory.hpp"

namespace gramfit::bindings {
namespace {

bool are_in_range(const Int64Array& values, Index begin, Index end) {
  return std::all_of(values.data(), values.data() + values.size(),
                     [&](Index value) { return value >= begin && value < end; });
}

// Returns the data of `source`, which must be None or a contiguous array of `size` values.
template <class T>
const T* get_optional_data(py::handle source, const char* name, Index size) {
  using Array = py::array_t<T, py::array::c_style>;
  if (source.is_none()) return nullptr;
  if (!py::isinstance<Array>(source) || py::reinterpret_borrow<Array>(source).size() != size) {
    throw py::value_error(py::str("{} must be a contiguous {} array of size {}.")
                              .format(name, py::dtype::of<T>(), size));
  }
  return py::reinterpret_borrow<Array>(source).data();
}

// Owns the converted BatchedOptions, and runs kernels under them.
struct KernelRunner {
  std::vector<double> squared_storage_error;
  batched::BatchedOptions options;
  Index field_count;

  explicit KernelRunner(py::handle source)
      : squared_storage_error(read_vector(source.attr("squared_storage_error"))),
        options{.column_count = std::ssize(squared_storage_error) + 1,
                .double_double = source.attr("is_double_double").cast<bool>(),
                .intercept = source.attr("intercept").cast<bool>(),
                .standard_errors = source.attr("standard_errors").cast<bool>(),
                .ridge = source.attr("ridge").cast<double>(),
                .min_rows = source.attr("min_rows").cast<double>(),
                .squared_storage_error = squared_storage_error.data(),
                .moment_error = source.attr("moment_error").cast<double>(),
                .coefficient_tolerance = source.attr("coefficient_tolerance").cast<double>(),
                .residual_tolerance = source.attr("residual_tolerance").cast<double>(),
                .storage_error_tolerance = source.attr("storage_error_tolerance").cast<double>(),
                .max_sum = source.attr("max_sum").cast<double>()},
        field_count(batched::get_moments_size<Isa::portable>(options)) {
    require(options.column_count <= batched::kMaxColumns,
            "options has more variables than the batched kernels support.");
  }

  // Calls kernel.operator()<isa>(scratch) without the GIL.
  template <class Kernel>
  void run(Index max_length, bool is_sliding, Kernel kernel) const {
    without_gil([&] {
      dispatch([&]<Isa isa>() {
        const Scratch scratch(batched::get_scratch_size<isa>(options, max_length, is_sliding));
        kernel.template operator()<isa>(scratch.data());
      });
    });
  }
};

template <class T>
T* get_output(py::handle results, const char* name, Index size) {
  const py::object field = results.attr(name);
  require(get_optional_data<T>(field, name, size) != nullptr, "results must hold arrays.");
  return py::reinterpret_borrow<py::array_t<T>>(field).mutable_data();
}

batched::BatchedResults read_results(py::handle results, Index fit_count,
                                     const batched::BatchedOptions& options) {
  const Index error_count = options.standard_errors ? options.column_count + 1 : 0;
  const bool has_excluded = py::len(results.attr("excluded")) > 0;
  return {get_output<std::uint8_t>(results, "status", fit_count),
          get_output<Index>(results, "n_rows", fit_count),
          get_output<double>(results, "r2", fit_count),
          get_output<double>(results, "intercept", fit_count),
          get_output<double>(results, "coef", fit_count * (options.column_count - 1)),
          get_output<double>(results, "errors", fit_count * error_count),
          has_excluded
              ? get_output<bool>(results, "excluded", fit_count * (options.column_count - 1))
              : nullptr};
}

Index get_maximum(const Int64Array& values) {
  return *std::max_element(values.data(), values.data() + values.size());
}

batched::Segments make_segments(const RowBlock& row_block, py::handle order, py::handle decay,
                                const Int64Array& first, const Int64Array& count,
                                const batched::BatchedOptions& options) {
  const Index row_count = order.is_none() ? row_block.rows : static_cast<Index>(py::len(order));
  const Index decay_size = decay.is_none() || py::len(decay) == 1 ? 1 : row_count;
  require(row_block.width() == options.column_count && row_block.rows > 0 && row_count > 0,
          "block must have at least one row, the variables of options, and one target.");
  require(first.size() == count.size() && first.size() > 0,
          "first and count must have the same positive length.");
  return {.columns = row_block.columns.data(),
          .weights = row_block.weights ? &*row_block.weights : nullptr,
          .row_count = row_count,
          .order = get_optional_data<Index>(order, "order", row_count),
          .first = first.data(),
          .count = count.data(),
          .segment_count = first.size(),
          .max_length = max_index(1, get_maximum(count)),
          .decay = get_optional_data<double>(decay, "decay", decay_size),
          .decay_stride = decay_size > 1 ? 1 : 0};
}

template <class Time>
Int64Array find_window_starts(const py::array_t<Time, py::array::c_style>& times,
                              const Int64Array& group_count, Time duration) {
  require(
      are_in_range(group_count, 0, times.size() + 1) &&
          std::reduce(group_count.data(), group_count.data() + group_count.size()) == times.size(),
      "count must sum to the length of times.");
  Int64Array starts(times.size());
  Index* const out = starts.mutable_data();
  const Time* const data = times.data();
  const std::span<const Index> counts(group_count.data(), group_count.size());
  without_gil([&] {
    Index first = 0;
    for (const Index count : counts) {
      batched::find_window_starts(std::span(data + first, count), duration, first, out + first);
      first += count;
    }
  });
  return starts;
}

Int64Array split_windows(const Int64Array& starts, Index max_length) {
  require(max_length > 0, "max_length must be positive.");
  const std::span<const Index> span(starts.data(), starts.size());
  const auto firsts = without_gil([&] { return batched::split_windows(span, max_length); });
  return Int64Array(std::ssize(firsts), firsts.data());
}

py::tuple sort_rows(
    const py::array_t<std::int32_t, py::array::c_style | py::array::forcecast>& codes,
    Index group_count) {
  Int64Array order(codes.size());
  Int64Array counts(group_count);
  const std::span<const std::int32_t> code_span(codes.data(), codes.size());
  const std::span<Index> order_span(order.mutable_data(), order.size());
  const std::span<Index> count_span(counts.mutable_data(), counts.size());
  const Index row_count =
      without_gil([&] { return batched::sort_rows(code_span, count_span, order_span); });
  return py::make_tuple(order[py::slice(0, row_count, 1)], counts);
}

Float64Array compute_segment_moments(py::handle rows, py::handle order, const Int64Array& first,
                                     const Int64Array& count, py::handle options,
                                     py::handle decay) {
  const KernelRunner runner(options);
  const RowBlock row_block = make_row_block(rows);
  const batched::Segments segments =
      make_segments(row_block, order, decay, first, count, runner.options);
  Float64Array moments({segments.segment_count, runner.field_count});
  double* const out = moments.mutable_data();
  runner.run(segments.max_length, false, [&]<Isa isa>(double* scratch) {
    batched::compute_segment_moments<isa>(runner.options, segments, out, scratch);
  });
  return moments;
}

Float64Array merge_moments(const Float64Array& left, const Float64Array& right, py::handle options,
                           py::handle left_decay) {
  const KernelRunner runner(options);
  require(left.size() == right.size() && left.size() % runner.field_count == 0,
          "left and right must hold the same number of moments under options.");
  Float64Array moments(std::vector<py::ssize_t>(left.shape(), left.shape() + left.ndim()));
  double* const out = moments.mutable_data();
  const Index count = left.size() / runner.field_count;
  const auto* const decay = get_optional_data<double>(left_decay, "left_decay", count);
  runner.run(0, false, [&]<Isa isa>(double* scratch) {
    batched::merge_moments<isa>(runner.options, count, left.data(), right.data(), decay, out,
                                scratch);
  });
  return moments;
}

void solve_moments(const Float64Array& moments, const Int64Array& fit_indices, py::handle options,
                   py::handle results) {
  const KernelRunner runner(options);
  const auto fit_count = static_cast<Index>(py::len(results.attr("status")));
  const batched::BatchedResults out = read_results(results, fit_count, runner.options);
  const Index count = fit_indices.size();
  require(moments.size() == count * runner.field_count,
          "moments must have one entry per fit index.");
  require(are_in_range(fit_indices, 0, fit_count), "fit_indices must index rows of results.");
  runner.run(0, false, [&]<Isa isa>(double* scratch) {
    batched::solve_moments<isa>(runner.options, count, moments.data(), fit_indices.data(), out,
                                scratch);
  });
}

void solve_windows(py::handle rows, py::handle windows, py::handle options, py::handle results) {
  const KernelRunner runner(options);
  const RowBlock row_block = make_row_block(rows);
  const auto first = windows.attr("first").cast<Int64Array>();
  const auto count = windows.attr("length").cast<Int64Array>();
  const auto suffix_first = windows.attr("suffix_first").cast<Int64Array>();
  const auto suffix_count = windows.attr("suffix_length").cast<Int64Array>();
  batched::Segments segments = make_segments(row_block, windows.attr("order"),
                                             windows.attr("decay"), first, count, runner.options);
  const Index size = segments.segment_count;
  require(suffix_first.size() == size && suffix_count.size() == size,
          "suffix_first and suffix_length must have one entry per segment.");
  for (Index index = 0; index < size; ++index) {
    require(
        first.data()[index] >= 0 && first.data()[index] + count.data()[index] <= segments.row_count,
        "Segments must lie within the rows.");
  }
  segments.max_length = max_index(segments.max_length, get_maximum(suffix_count));
  const py::object middle_moments = windows.attr("middle_moments");
  const batched::WindowTails tails{
      .starts = get_optional_data<Index>(windows.attr("starts"), "starts", segments.row_count),
      .suffix_first = suffix_first.data(),
      .suffix_count = suffix_count.data(),
      .middle_moments =
          get_optional_data<double>(middle_moments, "middle_moments", size * runner.field_count),
      .middle_decay =
          get_optional_data<double>(windows.attr("middle_decay"), "middle_decay", size)};
  const batched::BatchedResults out = read_results(results, row_block.rows, runner.options);
  runner.run(segments.max_length, true, [&]<Isa isa>(double* scratch) {
    batched::solve_windows<isa>(runner.options, segments, tails, out, scratch);
  });
}

void bind_batched(py::module_& module) {
  module.def("sort_rows", sort_rows);
  module.def("find_window_starts", find_window_starts<std::uint64_t>);
  module.def("find_window_starts", find_window_starts<double>);
  module.def("split_windows", split_windows);
  module.def("compute_segment_moments", compute_segment_moments);
  module.def("merge_moments", merge_moments);
  module.def("solve_moments", solve_moments);
  module.def("solve_windows", solve_windows);
}

const Submodule batched_submodule("batched", bind_batched);

}  // namespace
}  // namespace gramfit::bindings
