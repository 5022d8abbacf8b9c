#pragma once

// Conversions between Python objects and the core's types. Binding files only convert arguments and
// release the GIL.

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <optional>
#include <utility>

#include "core/row_block.hpp"
#include "core/solution.hpp"
#include "runtime/threads.hpp"

namespace gramfit::bindings {

namespace py = pybind11;
using namespace gramfit::detail;

inline bool is_aligned(const py::array& array) {
  return (array.flags() & py::detail::npy_api::NPY_ARRAY_ALIGNED_) != 0;
}

// A static Submodule registers `gramfit._cpp.<name>`, whose contents `bind` defines.
struct Submodule {
  Submodule(const char* name, void (*bind)(py::module_&)) noexcept;

  const char* name;
  void (*bind)(py::module_&);
  const Submodule* next;
};

using Float64Array = py::array_t<double, py::array::c_style | py::array::forcecast>;
using Int64Array = py::array_t<Index, py::array::c_style | py::array::forcecast>;

// Throws ValueError unless `condition` holds. Guards the kernels against out-of-bounds access.
inline void require(bool condition, const char* message) {
  if (!condition) throw py::value_error(message);
}

// Throws ValueError unless `matrix`, the argument `name`, has the expected shape.
template <class Scalar>
void require_shape(const char* name, const Matrix<Scalar>& matrix, Index rows, Index cols) {
  if (matrix.rows() == rows && matrix.cols() == cols) return;
  throw py::value_error(py::str("{} has shape ({}, {}); expected ({}, {}).")
                            .format(name, matrix.rows(), matrix.cols(), rows, cols));
}

// `threads` is a count or None. The context cancels the call when a signal handler raises.
Context make_context(py::handle threads);

template <class Work>
decltype(auto) without_gil(Work&& work) {
  const py::gil_scoped_release released;
  return std::forward<Work>(work)();
}

// Appends the columns of a 1-D or 2-D array. False if kernels cannot read it in place.
bool append_array(RowBlock& row_block, py::handle array);
bool set_weights(RowBlock& row_block, py::handle weights);

// Read gramfit.core's RowBlock, PolynomialTerms, ColumnTransform and MomentMatrix.
RowBlock make_row_block(py::handle row_block);
PolynomialTerms read_terms(py::handle terms);
ColumnTransform read_transform(py::handle transform);
template <class Scalar>
MomentMatrix<Scalar> read_moments(py::handle moments);

// Copies a 2-D float64 array, or a DoubleDouble of two such arrays.
template <class Scalar>
Matrix<Scalar> read_matrix(py::handle array);
bool is_double_double(py::handle array);
std::vector<double> read_vector(py::handle array);

// Returns a view of `matrix` that keeps `owner` alive: a float64 array, or a (hi, lo) pair.
template <class Scalar>
py::object make_view(const Matrix<Scalar>& matrix, py::handle owner);

// As make_view, but takes ownership of `matrix`.
template <class Scalar>
py::object to_python(Matrix<Scalar> matrix);

template <class T>
py::array_t<T> to_python(const std::vector<T>& values) {
  return py::array_t<T>(static_cast<py::ssize_t>(values.size()), values.data());
}

// An object that gramfit.kernels.cpp.solvers.unpack turns into a Solution.
py::object to_python(Solution solution);

}  // namespace gramfit::bindings
