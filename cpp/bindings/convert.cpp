#include "convert.hpp"

#include <algorithm>
#include <chrono>
#include <limits>
#include <memory>

namespace gramfit::bindings {
namespace {

constexpr std::chrono::milliseconds kSignalInterval{50};  // acquiring the GIL may block

std::optional<Type> get_type(const py::array& array) {
  const py::dtype dtype = array.dtype();
  if (dtype.byteorder() != '=') return std::nullopt;
  if (dtype.kind() == 'f' && dtype.itemsize() == 8) return Type::float64;
  if (dtype.kind() == 'f' && dtype.itemsize() == 4) return Type::float32;
  if (dtype.kind() == 'i' && dtype.itemsize() == 8) return Type::int64;
  if (dtype.kind() == 'u' && dtype.itemsize() == 8) return Type::uint64;
  return std::nullopt;
}

}  // namespace

Context make_context(py::handle threads) {
  using Clock = std::chrono::steady_clock;
  const auto poll = [deadline = Clock::time_point{}]() mutable {
    const Clock::time_point now = Clock::now();
    if (now < deadline) return;
    if (std::exchange(deadline, now + kSignalInterval) == Clock::time_point{}) return;
    const py::gil_scoped_acquire lock;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  };
  const Index count = threads.is_none() ? 0 : PyNumber_AsSsize_t(threads.ptr(), nullptr);
  if (count < 0) throw py::error_already_set();
  return {static_cast<int>(std::min<Index>(count, std::numeric_limits<int>::max())), poll};
}

bool append_array(RowBlock& row_block, py::handle array) {
  // Subclasses, such as masked arrays, have semantics that the buffer does not hold.
  if (Py_TYPE(array.ptr()) != py::detail::npy_api::get().PyArray_Type_) return false;
  const auto values = py::reinterpret_borrow<py::array>(array);
  const std::optional<Type> type = get_type(values);
  const bool aligned = (values.flags() & py::detail::npy_api::NPY_ARRAY_ALIGNED_) != 0;
  if (!type || !aligned || values.ndim() < 1 || values.ndim() > 2) return false;
  if (row_block.columns.empty()) row_block.rows = values.shape(0);
  if (row_block.rows != values.shape(0)) return false;
  const bool is_vector = values.ndim() == 1;
  row_block.append(values.data(), *type, is_vector ? 1 : values.shape(1), values.strides(0),
                   is_vector ? 0 : values.strides(1));
  return true;
}

bool set_weights(RowBlock& row_block, py::handle weights) {
  if (weights.is_none()) return true;
  const Index width = row_block.width();
  if (!append_array(row_block, weights) || row_block.width() != width + 1) return false;
  row_block.weights = row_block.columns.back();
  row_block.columns.pop_back();
  return true;
}

RowBlock make_row_block(py::handle row_block) {
  const auto parts = py::reinterpret_borrow<py::tuple>(row_block);
  RowBlock result;
  bool readable = true;
  for (const py::handle part : parts[0]) readable = readable && append_array(result, part);
  result.variable_count = result.width();
  for (const py::handle part : parts[1]) readable = readable && append_array(result, part);
  if (!readable || !set_weights(result, parts[2])) {
    throw py::type_error(
        "row_block must hold aligned float64, float32, int64 or uint64 arrays of equal length.");
  }
  return result;
}

PolynomialTerms read_terms(py::handle terms) {
  return PolynomialTerms(terms.attr("n_variables").cast<Index>(), terms.attr("degree").cast<int>(),
                         terms.attr("interactions").cast<bool>());
}

ColumnTransform read_transform(py::handle transform) {
  const auto exponent = transform.attr("exponent").cast<Int64Array>();
  ColumnTransform result{read_terms(transform.attr("terms")), read_vector(transform.attr("shift")),
                         std::vector<int>(exponent.size()),
                         transform.attr("weight_exponent").cast<int>()};
  std::transform(exponent.data(), exponent.data() + exponent.size(), result.exponent.begin(),
                 [](Index value) { return static_cast<int>(value); });
  if (result.shift.size() != result.exponent.size() || result.target_count() < 0) {
    throw py::value_error("transform must have one shift and one exponent per column.");
  }
  return result;
}

bool is_double_double(py::handle array) { return !py::isinstance<py::array>(array); }

std::vector<double> read_vector(py::handle array) {
  const auto values = array.cast<Float64Array>();
  return {values.data(), values.data() + values.size()};
}

template <class Scalar>
Matrix<Scalar> read_matrix(py::handle array) {
  using Strided = py::array_t<double, py::array::forcecast>;
  const bool has_low_words = is_double_double(array);
  const auto high = (has_low_words ? array.attr("hi") : py::reinterpret_borrow<py::object>(array))
                        .cast<Strided>();
  const auto hi = high.unchecked<2>();
  if (!has_low_words) return Matrix<Scalar>::generate(hi.shape(0), hi.shape(1), hi);
  const auto low = array.attr("lo").cast<Strided>();
  const auto lo = low.unchecked<2>();
  return Matrix<Scalar>::generate(
      hi.shape(0), hi.shape(1), [&](Index i, Index j) { return DoubleDouble{hi(i, j), lo(i, j)}; });
}

template <class Scalar>
MomentMatrix<Scalar> read_moments(py::handle moments) {
  return {read_transform(moments.attr("transform")),
          read_matrix<Scalar>(moments.attr("products")),
          read_matrix<Scalar>(moments.attr("squares")[py::none()]),
          moments.attr("n_rows").cast<Index>(),
          moments.attr("max_weight").cast<double>(),
          read_vector(moments.attr("storage_epsilon")),
          moments.attr("log_weights").cast<double>()};
}

template <class Scalar>
py::object make_view(const Matrix<Scalar>& matrix, py::handle owner) {
  const auto make_word_view = [&](Index first) {
    constexpr Index kSize = sizeof(Scalar);
    const double* data = matrix.data() == nullptr ? nullptr : matrix.data() + first;
    return py::array_t<double>({matrix.rows(), matrix.cols()}, {matrix.cols() * kSize, kSize}, data,
                               owner);
  };
  if constexpr (kIsDoubleDouble<Scalar>)
    return py::make_tuple(make_word_view(0), make_word_view(1));
  return make_word_view(0);
}

template <class Scalar>
py::object to_python(Matrix<Scalar> matrix) {
  auto owned = std::make_unique<Matrix<Scalar>>(std::move(matrix));
  const py::capsule owner(owned.get(),
                          [](void* data) { delete static_cast<Matrix<Scalar>*>(data); });
  return make_view(*owned.release(), owner);
}

template Matrix<double> read_matrix(py::handle);
template Matrix<DoubleDouble> read_matrix(py::handle);
template MomentMatrix<double> read_moments(py::handle);
template MomentMatrix<DoubleDouble> read_moments(py::handle);
template py::object make_view(const Matrix<double>&, py::handle);
template py::object make_view(const Matrix<DoubleDouble>&, py::handle);
template py::object to_python(Matrix<double>);
template py::object to_python(Matrix<DoubleDouble>);

}  // namespace gramfit::bindings
