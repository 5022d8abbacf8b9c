#include "arrow.hpp"

#include <optional>

namespace gramfit::bindings {
namespace {

struct ArrowSchema {
  const char *format, *name, *metadata;
  std::int64_t flags, child_count;
  ArrowSchema** children;
  ArrowSchema* dictionary;
  void (*release)(ArrowSchema*);
  void* private_data;
};

struct ArrowStream {
  int (*get_schema)(ArrowStream*, ArrowSchema*);
  int (*get_next)(ArrowStream*, ArrowArray*);
  const char* (*get_last_error)(ArrowStream*);
  void (*release)(ArrowStream*);
  void* private_data;
};

// An entry of a string view array. Up to kInlineSize bytes follow `size` in place of the others.
struct StringView {
  static constexpr Index kInlineSize = 12;
  std::int32_t size, prefix, buffer_index, offset;
};

bool get_bit(const void* bitmap, Index index) {
  return (static_cast<const unsigned char*>(bitmap)[index / 8] >> index % 8 & 1) != 0;
}

bool may_have_nulls(const ArrowArray& chunk) {
  return chunk.null_count != 0 && chunk.buffers[0] != nullptr;
}

// `read_key(index)` is called for valid entries only, since the others may hold anything.
template <class Reader>
void read_valid_keys(const ArrowArray& chunk, Index index, std::span<ByteKey> keys,
                     Reader read_key) {
  const void* validity = may_have_nulls(chunk) ? chunk.buffers[0] : nullptr;
  for (ByteKey& key : keys) {
    key = validity == nullptr || get_bit(validity, index) ? read_key(index) : ByteKey::make_null();
    ++index;
  }
}

template <class Offset>
void read_offset_keys(const ArrowArray& chunk, Index first, std::span<ByteKey> keys) {
  const auto* offsets = static_cast<const Offset*>(chunk.buffers[1]);
  const auto* data = static_cast<const char*>(chunk.buffers[2]);
  const Index end = offsets[chunk.offset + chunk.length];
  read_valid_keys(chunk, first, keys, [=](Index index) {
    const Index start = offsets[index];
    return ByteKey::from_bytes(data + start, offsets[index + 1] - start, end - start);
  });
}

void read_view_keys(const ArrowArray& chunk, Index first, std::span<ByteKey> keys) {
  const auto* views = static_cast<const StringView*>(chunk.buffers[1]);
  const void* const* buffers = chunk.buffers + 2;
  read_valid_keys(chunk, first, keys, [=](Index index) {
    const StringView& view = views[index];
    const char* data = view.size <= StringView::kInlineSize
                           ? reinterpret_cast<const char*>(&view) + sizeof view.size
                           : static_cast<const char*>(buffers[view.buffer_index]) + view.offset;
    return ByteKey::from_bytes(data, view.size, StringView::kInlineSize);
  });
}

std::optional<py::dtype> get_number_dtype(std::string_view format) {
  switch (format.size() == 1 ? format[0] : 0) {
    case 'b':
      return py::dtype::of<bool>();
    case 'c':
      return py::dtype::of<std::int8_t>();
    case 'C':
      return py::dtype::of<std::uint8_t>();
    case 's':
      return py::dtype::of<std::int16_t>();
    case 'S':
      return py::dtype::of<std::uint16_t>();
    case 'i':
      return py::dtype::of<std::int32_t>();
    case 'I':
      return py::dtype::of<std::uint32_t>();
    case 'l':
      return py::dtype::of<std::int64_t>();
    case 'L':
      return py::dtype::of<std::uint64_t>();
    case 'f':
      return py::dtype::of<float>();
    case 'g':
      return py::dtype::of<double>();
    default:
      return std::nullopt;
  }
}

}  // namespace

ArrowColumn::ArrowColumn(py::handle column) {
  const py::object capsule = column.attr("__arrow_c_stream__")();  // it releases the stream
  auto* stream =
      static_cast<ArrowStream*>(PyCapsule_GetPointer(capsule.ptr(), "arrow_array_stream"));
  if (stream == nullptr) throw py::error_already_set();
  const auto check_status = [&](int status) {
    if (status == 0) return;
    const char* message = stream->get_last_error(stream);
    throw py::value_error(std::string("The column's Arrow stream failed: ") +
                          (message == nullptr ? "no reason given" : message));
  };
  ArrowSchema schema{};
  check_status(stream->get_schema(stream, &schema));
  std::int32_t metadata_count = 0;  // an extension type is declared in the metadata
  if (schema.metadata != nullptr)
    std::memcpy(&metadata_count, schema.metadata, sizeof metadata_count);
  if (schema.dictionary == nullptr && metadata_count == 0) format_ = schema.format;
  schema.release(&schema);
  for (bool is_finished = false; !is_finished;) {
    Chunk& chunk = chunks_.emplace_back();
    check_status(stream->get_next(stream, &chunk));
    is_finished = chunk.release == nullptr;
    if (is_finished || chunk.length == 0) {
      chunks_.pop_back();
    } else {
      first_rows_.push_back(first_rows_.back() + chunk.length);
    }
  }
}

void ArrowColumn::read_keys(Index first_row, std::span<ByteKey> keys) const {
  const auto read_chunk = format_[0] == 'v'   ? read_view_keys
                          : format_[0] == 'U' ? read_offset_keys<std::int64_t>
                                              : read_offset_keys<std::int32_t>;
  Index index = std::ranges::upper_bound(first_rows_, first_row) - first_rows_.begin() - 1;
  for (; !keys.empty(); ++index) {
    const Chunk& chunk = chunks_[index];
    const Index count = std::min(std::ssize(keys), first_rows_[index + 1] - first_row);
    read_chunk(chunk, chunk.offset + first_row - first_rows_[index], keys.first(count));
    keys = keys.subspan(count);
    first_row += count;
  }
}

std::vector<py::array> ArrowColumn::get_arrays(py::handle owner) const {
  const std::optional<py::dtype> dtype = get_number_dtype(format_);
  if (!dtype || std::ranges::any_of(chunks_, may_have_nulls)) return {};
  std::vector<py::array> arrays;
  for (const Chunk& chunk : chunks_) {
    const auto* data = static_cast<const char*>(chunk.buffers[1]);
    const py::array::ShapeContainer shape{chunk.length};
    if (format_ == "b") {
      auto* values = static_cast<bool*>(arrays.emplace_back(*dtype, shape).mutable_data());
      for (Index i = 0; i < chunk.length; ++i) values[i] = get_bit(data, chunk.offset + i);
    } else {
      arrays.emplace_back(*dtype, shape, data + chunk.offset * dtype->itemsize(), owner);
      py::detail::array_proxy(arrays.back().ptr())->flags &=
          ~py::detail::npy_api::NPY_ARRAY_WRITEABLE_;
    }
  }
  return arrays;
}

}  // namespace gramfit::bindings
