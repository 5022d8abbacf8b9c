// Reads and encodes the columns of data frames. See kernels.compiled_protocol.CompiledColumns.

#include <cmath>
#include <memory>

#include "arrow.hpp"

namespace gramfit::bindings {
namespace {

using CodeArray = py::array_t<Code>;

// Thrown for an object that is not text that a KeyReader can read.
struct UnreadableObject : std::exception {};

std::span<Code> to_span(CodeArray& codes) {
  return {codes.mutable_data(), static_cast<std::size_t>(codes.size())};
}

bool has_kind(const py::dtype& dtype, std::string_view kinds) {
  return kinds.find(dtype.kind()) != std::string_view::npos;
}

// Returns (keys, codes, null count), with the keys as an object array of str.
py::object make_text_labels(const Dictionary& dictionary, const CodeArray& codes) {
  py::array_t<PyObject*> keys(std::ssize(dictionary.keys));
  PyObject** item = keys.mutable_data();
  for (const std::string_view key : dictionary.keys)
    Py_XDECREF(std::exchange(*item++, py::str(key.data(), key.size()).release().ptr()));
  return py::make_tuple(keys, codes, dictionary.null_count);
}

py::object encode_arrow_text(const ArrowColumn& column, py::handle threads) {
  CodeArray codes(column.get_row_count());
  const std::span<Code> output = to_span(codes);
  const Context context = make_context(threads);
  const auto read_keys = [&](Index row, std::span<ByteKey> keys) { column.read_keys(row, keys); };
  return make_text_labels(
      without_gil([&] { return encode_bytes(read_keys, argsort_bytes, output, context); }), codes);
}

// Text other than ASCII needs the interpreter, and so the thread that holds the GIL.
ByteKey read_object_key(PyObject* object, bool holds_gil) {
  if (object != nullptr && PyUnicode_CheckExact(object)) [[likely]] {
    Py_ssize_t size = PyUnicode_GET_LENGTH(object);
    if (PyUnicode_IS_COMPACT_ASCII(object)) [[likely]]
      return ByteKey::from_bytes(static_cast<const char*>(PyUnicode_DATA(object)), size, size);
    if (!holds_gil) throw UnreadableObject();
    if (const char* data = PyUnicode_AsUTF8AndSize(object, &size))
      return ByteKey::from_bytes(data, size, size);
    PyErr_Clear();  // a lone surrogate
  } else if (object == nullptr || object == Py_None ||
             (PyFloat_CheckExact(object) && std::isnan(PyFloat_AS_DOUBLE(object)))) {
    return ByteKey::make_null();
  }
  throw UnreadableObject();
}

// The GIL stays held and no signal handler runs, so that the objects outlive their keys.
py::object encode_object_text(const py::array& objects, py::handle threads) {
  if (!is_aligned(objects)) return py::none();
  CodeArray codes(objects.size());
  const auto items = objects.unchecked<PyObject*, 1>();
  for (const bool is_serial : {false, true}) {
    const auto read_keys = [&](Index row, std::span<ByteKey> keys) {
      for (Index i = 0; i < std::ssize(keys); ++i) __builtin_prefetch(items(row + i));
      for (ByteKey& key : keys) key = read_object_key(items(row++), is_serial);
    };
    const Context context{is_serial ? 1 : make_context(threads).threads, nullptr};
    try {
      return make_text_labels(encode_bytes(read_keys, argsort_bytes, to_span(codes), context),
                              codes);
    } catch (const UnreadableObject&) {
      continue;
    }
  }
  return py::none();
}

py::object encode_text(py::handle column, py::handle threads) {
  if (py::isinstance<py::array>(column)) {
    const auto objects = py::reinterpret_borrow<py::array>(column);
    require(objects.ndim() == 1 && objects.dtype().kind() == 'O', "column must be 1-D objects.");
    return encode_object_text(objects, threads);
  }
  const ArrowColumn arrow_column(column);
  return arrow_column.is_text() ? encode_arrow_text(arrow_column, threads) : py::none();
}

template <class Integer>
std::optional<py::array> encode_integers(const py::array& values, std::span<Code> codes,
                                         const Context& context) {
  if (!py::isinstance<py::array_t<Integer>>(values) || !is_aligned(values)) return std::nullopt;
  const auto items = values.unchecked<Integer, 1>();
  const auto keys = without_gil([&] {
    return encode_narrow_range<Integer>([items](Index row) { return items(row); }, codes, context);
  });
  if (keys.empty()) return std::nullopt;
  return to_python(keys);
}

py::tuple encode_array(const py::array& values, py::handle threads) {
  const py::dtype dtype = values.dtype();
  require(values.ndim() == 1 && has_kind(dtype, "biufmMSU"),
          "values must be a 1-D array of numbers, dates or fixed-width text.");
  CodeArray codes(values.size());
  const std::span<Code> output = to_span(codes);
  const Context context = make_context(threads);
  for (const auto encode : {encode_integers<std::int64_t>, encode_integers<std::int32_t>,
                            encode_integers<std::uint32_t>, encode_integers<std::int16_t>,
                            encode_integers<std::int8_t>}) {
    if (const auto keys = encode(values, output, context)) return py::make_tuple(*keys, codes);
  }
  const auto* data = static_cast<const char*>(values.data());
  const Index size = dtype.itemsize(), stride = values.strides(0);
  const auto read_keys = [=](Index row, std::span<ByteKey> keys) {
    for (ByteKey& key : keys) key = ByteKey::from_bytes(data + row++ * stride, size, size);
  };
  py::object sorted_keys;
  const auto argsort = [&](const std::vector<std::string_view>& keys) {
    const py::gil_scoped_acquire lock;
    py::array distinct(dtype, py::array::ShapeContainer{std::ssize(keys)});
    auto* item = static_cast<char*>(distinct.mutable_data());
    for (const std::string_view key : keys) item = std::ranges::copy(key, item).out;
    const auto order = distinct.attr("argsort")().cast<Int64Array>();
    sorted_keys = distinct[order];
    return std::vector<Code>(order.data(), order.data() + order.size());
  };
  without_gil([&] { encode_bytes(read_keys, argsort, output, context); });
  return py::make_tuple(sorted_keys, codes);
}

// Returns `chunks` as one array of a kernel's type, or None if that takes a copy that is not
// allowed.
py::object join_numbers(const std::vector<py::array>& chunks, bool allows_copy) {
  if (chunks.empty()) return py::none();
  RowBlock probe;
  if (chunks.size() == 1 && append_array(probe, chunks[0])) return chunks[0];
  const py::dtype dtype = chunks[0].dtype();
  const bool is_narrow_integer = has_kind(dtype, "biu") && dtype.itemsize() < 8;
  if (!allows_copy || !(is_narrow_integer || append_array(probe, chunks[0]))) return py::none();
  py::object values = chunks[0];
  if (chunks.size() > 1) {
    py::list parts;
    for (const py::array& chunk : chunks) parts.append(chunk);
    values = py::module_::import("numpy").attr("concatenate")(parts);
  }
  if (is_narrow_integer) return values.cast<Int64Array>();
  return values;
}

py::object read_column(py::handle column, bool allows_copy, bool encodes_text, py::handle threads) {
  if (column.is_none()) return py::none();
  if (Py_TYPE(column.ptr()) == py::detail::npy_api::get().PyArray_Type_) {
    const auto values = py::reinterpret_borrow<py::array>(column);
    if (values.ndim() != 1) return py::none();
    if (values.dtype().kind() != 'O') return join_numbers({values}, allows_copy);
    return encodes_text ? encode_object_text(values, threads) : py::none();
  }
  auto pointer = std::make_unique<ArrowColumn>(column);
  if (pointer->is_text()) return encodes_text ? encode_arrow_text(*pointer, threads) : py::none();
  const py::capsule owner(pointer.get(),
                          [](void* data) { delete static_cast<ArrowColumn*>(data); });
  return join_numbers(pointer.release()->get_arrays(owner), allows_copy);
}

void bind_columns(py::module_& module) {
  module.def("encode_text", &encode_text);
  module.def("encode_array", &encode_array);
  module.def("read_columns",
             [](const py::list& columns, bool allows_copy, bool encodes_text, py::handle threads) {
               py::list items;
               for (const py::handle column : columns)
                 items.append(read_column(column, allows_copy, encodes_text, threads));
               return items;
             });
}

const Submodule columns_submodule("columns", bind_columns);

}  // namespace
}  // namespace gramfit::bindings
