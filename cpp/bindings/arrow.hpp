#pragma once

// A column that another library exports through the Arrow C stream interface.

#include <cstdint>
#include <deque>
#include <string>

#include "convert.hpp"
#include "core/label_encoding.hpp"

namespace gramfit::bindings {

// The layout is fixed by the Arrow C data interface.
struct ArrowArray {
  std::int64_t length, null_count, offset, buffer_count, child_count;
  const void** buffers;
  ArrowArray** children;
  ArrowArray* dictionary;
  void (*release)(ArrowArray*);
  void* private_data;
};

// Owns the chunks of a column, without copying them.
class ArrowColumn {
 public:
  // `column` has the method __arrow_c_stream__.
  explicit ArrowColumn(py::handle column);

  [[nodiscard]] Index get_row_count() const { return first_rows_.back(); }
  [[nodiscard]] bool is_text() const { return format_ == "u" || format_ == "U" || format_ == "vu"; }

  // A KeyReader for text.
  void read_keys(Index first_row, std::span<ByteKey> keys) const;

  // Returns numbers or booleans with no nulls as one 1-D array for each chunk, or else no arrays.
  // Numbers are read-only views that keep `owner` alive.
  [[nodiscard]] std::vector<py::array> get_arrays(py::handle owner) const;

 private:
  struct Chunk : ArrowArray {
    Chunk() : ArrowArray{} {}
    Chunk(const Chunk&) = delete;
    Chunk& operator=(const Chunk&) = delete;
    ~Chunk() {
      if (release != nullptr) release(this);
    }
  };

  std::string format_;                // empty for dictionary and extension types
  std::deque<Chunk> chunks_;          // none is empty
  std::vector<Index> first_rows_{0};  // of each chunk, and then the row count
};

}  // namespace gramfit::bindings
