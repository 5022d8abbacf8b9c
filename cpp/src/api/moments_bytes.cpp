// The byte format of Moments: a sequence of little-endian int64 and float64 values. The magic
// number and the version come first, and an FNV-1a checksum of all earlier bytes comes last.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "api/input.hpp"
#include "api/moments_state.hpp"

namespace gramfit {
namespace {

using namespace detail;
using Sums = MomentMatrix<DoubleDouble>;

static_assert(std::endian::native == std::endian::little, "The byte format is little-endian.");

constexpr Index kMagic = 0x4d5449464d415247;  // "GRAMFITM"
constexpr Index kVersion = 1;
constexpr Index kValueSize = 8;
constexpr Index kMaxExponent = 1000;  // the limit of compute_scale_exponent
constexpr Index kMaxRows = Index{1} << 61;

std::uint64_t compute_checksum(std::span<const std::byte> bytes) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const std::byte byte : bytes)
    hash = (hash ^ static_cast<std::uint64_t>(byte)) * 0x100000001b3;
  return hash;
}

void require_valid(bool condition, const char* cause) {
  if (!condition) throw_invalid_argument("bytes does not hold valid Moments: ", cause, ".");
}

struct ByteWriter {
  std::vector<std::byte> bytes;

  void write_doubles(const double* values, Index count) { append(values, count); }
  void write_integer(Index value) { append(&value, 1); }

 private:
  void append(const void* values, Index count) {
    const std::size_t offset = bytes.size();
    bytes.resize(offset + count * kValueSize);
    if (count > 0) std::memcpy(bytes.data() + offset, values, count * kValueSize);
  }
};

class ByteReader {
 public:
  explicit ByteReader(std::span<const std::byte> bytes) : bytes_(bytes) {}

  [[nodiscard]] Index count_remaining() const { return std::ssize(bytes_) / kValueSize; }

  void read_doubles(double* values, Index count) {
    consume(values, count);
    require_valid(std::all_of(values, values + count, [](double x) { return std::isfinite(x); }),
                  "a value is not finite");
  }

  Index read_integer(Index minimum = std::numeric_limits<Index>::min(),
                     Index maximum = std::numeric_limits<Index>::max()) {
    Index value = 0;
    consume(&value, 1);
    require_valid(value >= minimum && value <= maximum, "an integer field is out of range");
    return value;
  }

 private:
  void consume(void* values, Index count) {
    require_valid(count <= count_remaining(), "it is truncated");
    if (count > 0) std::memcpy(values, bytes_.data(), count * kValueSize);
    bytes_ = bytes_.subspan(count * kValueSize);
  }

  std::span<const std::byte> bytes_;
};

// Calls visit(data, count) for each floating-point field of `sums`, in the order of the format.
template <class MomentSums, class Visit>
void for_each_field(MomentSums& sums, Visit visit) {
  visit(sums.transform.shift.data(), std::ssize(sums.transform.shift));
  visit(sums.storage_epsilon.data(), std::ssize(sums.storage_epsilon));
  visit(&sums.max_weight, 1);
  visit(&sums.log_weights, 1);
  visit(sums.products.data(), 2 * sums.products.rows() * sums.products.cols());
  visit(sums.squares.data(), 2 * sums.squares.cols());
}

Sums read_sums(ByteReader& reader, const PolynomialTerms& terms, Index target_count, Index rows) {
  const Index size = terms.design_column_count();
  require_valid(size + target_count <= reader.count_remaining() / (2 * size), "it is truncated");
  Sums sums{ColumnTransform::make_identity(terms, target_count),
            Matrix<DoubleDouble>(size, size + target_count),
            Matrix<DoubleDouble>(1, target_count),
            rows,
            0.0,
            std::vector<double>(terms.variable_count())};
  const auto read_exponent = [&] {
    return static_cast<int>(reader.read_integer(-kMaxExponent, kMaxExponent));
  };
  sums.transform.weight_exponent = read_exponent();
  std::ranges::generate(sums.transform.exponent, read_exponent);
  for_each_field(sums, [&](double* values, Index count) { reader.read_doubles(values, count); });
  require_valid(sums.weight() > 0, "the total weight is not positive");
  return sums;
}

// A witness starts with its row count, which is -1 if there is none.
void write_witness(ByteWriter& writer, const std::optional<WitnessRows>& witness) {
  if (!witness) {
    writer.write_integer(-1);
    return;
  }
  writer.write_integer(std::ssize(witness->values) / std::ssize(witness->storage_epsilon));
  writer.write_integer(witness->is_conclusive ? 1 : 0);
  writer.write_doubles(witness->storage_epsilon.data(), std::ssize(witness->storage_epsilon));
  writer.write_doubles(witness->values.data(), std::ssize(witness->values));
}

std::optional<WitnessRows> read_witness(ByteReader& reader, Index variable_count) {
  const Index rows = reader.read_integer(-1, reader.count_remaining() / variable_count);
  if (rows < 0) return std::nullopt;
  WitnessRows witness{std::vector<double>(rows * variable_count),
                      std::vector<double>(variable_count), reader.read_integer(0, 1) == 1};
  reader.read_doubles(witness.storage_epsilon.data(), variable_count);
  reader.read_doubles(witness.values.data(), rows * variable_count);
  return witness;
}

}  // namespace

std::vector<std::byte> Moments::to_bytes() const {
  ByteWriter writer;
  writer.write_integer(kMagic);
  writer.write_integer(kVersion);
  writer.write_integer(state_ ? state_->terms.variable_count() : 0);
  if (state_) {
    writer.write_integer(state_->terms.degree());
    writer.write_integer(state_->terms.interactions() ? 1 : 0);
    writer.write_integer(state_->target_count);
    writer.write_integer(rows());
    if (const auto& sums = state_->sums) {
      writer.write_integer(sums->transform.weight_exponent);
      for (const int exponent : sums->transform.exponent) writer.write_integer(exponent);
      for_each_field(
          *sums, [&](const double* values, Index count) { writer.write_doubles(values, count); });
    }
    write_witness(writer, state_->witness);
  }
  writer.write_integer(std::bit_cast<Index>(compute_checksum(writer.bytes)));
  return std::move(writer.bytes);
}

Moments Moments::from_bytes(std::span<const std::byte> bytes) {
  ByteReader reader(bytes);
  require_valid(reader.read_integer() == kMagic, "the magic number is wrong");
  if (const Index version = reader.read_integer(); version != kVersion) {
    throw_invalid_argument("bytes has format version ", version,
                           ", but this library reads version ", kVersion,
                           ". Upgrade gramfit, or check the source of the bytes.");
  }
  const auto checksum =
      std::bit_cast<Index>(compute_checksum(bytes.first(bytes.size() - kValueSize)));
  require_valid(ByteReader(bytes.last(kValueSize)).read_integer() == checksum,
                "the checksum does not match");

  Moments moments;
  if (const Index variable_count = reader.read_integer(0, kMaxTerms); variable_count > 0) {
    const auto degree = static_cast<int>(reader.read_integer(1, kMaxDegree));
    const bool interactions = reader.read_integer(0, 1) == 1;
    const Index target_count = reader.read_integer(1, std::numeric_limits<int>::max());
    const Index row_count = reader.read_integer(0, kMaxRows);
    State state{PolynomialTerms(variable_count, degree, interactions), target_count, {}};
    if (row_count > 0) state.sums = read_sums(reader, state.terms, target_count, row_count);
    state.witness = read_witness(reader, variable_count);
    moments.state_ = std::make_shared<const State>(std::move(state));
  }
  require_valid(reader.count_remaining() == 1 && bytes.size() % kValueSize == 0,
                "its length does not match its shape");
  return moments;
}

}  // namespace gramfit
