#include "core/label_encoding.hpp"

#include <array>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "runtime/thread_count.hpp"

namespace gramfit::detail {
namespace {

constexpr Index kBatchRowCount = 128;  // keys that are hashed and prefetched before their lookups
constexpr Index kMinTaskRowCount = 1 << 14;
constexpr Index kMaxTaskCount = 8;  // each task's table may hold every key, and merging is serial
constexpr Index kInlineSize = 16;
constexpr std::size_t kMinSlotCount = 64;
constexpr std::size_t kMaxSparseSlotCount = 1 << 13;  // up to here, few collisions beat few misses

std::uint64_t mix_words(std::uint64_t left, std::uint64_t right) {
  __extension__ using Product = unsigned __int128;
  const Product product = Product{left ^ 0x9e3779b97f4a7c15U} * (right ^ 0xd6e8feb86659fd93U);
  return static_cast<std::uint64_t>(product) ^ static_cast<std::uint64_t>(product >> 64);
}

std::uint64_t compute_hash(const ByteKey& key) {
  std::uint64_t state = key.head + key.size;
  for (Index offset = 8; offset < key.size - 8; offset += 8) {
    std::uint64_t word = 0;
    std::memcpy(&word, key.data + offset, 8);
    state = mix_words(state, word);
  }
  return mix_words(state, key.tail) * 0xff51afd7ed558ccdU;  // a table uses the high bits
}

// An open-addressing hash table that numbers its keys in order of insertion.
class KeyTable {
 public:
  [[nodiscard]] const std::vector<std::string_view>& get_keys() const { return keys_; }

  // Writes the code of each key, or -1 for a null, and returns the number of nulls.
  Index encode_rows(const KeyReader& read_keys, Index first_row, std::span<Code> codes) {
    std::array<ByteKey, kBatchRowCount> keys;  // NOLINT(*-member-init)
    Index null_count = 0;
    for (Index start = 0; start < std::ssize(codes); start += kBatchRowCount) {
      const Index count = std::min(kBatchRowCount, std::ssize(codes) - start);
      read_keys(first_row + start, std::span(keys.data(), count));
      for (Index i = 0; slots_.size() > kMaxSparseSlotCount && i < count; ++i)
        __builtin_prefetch(&slots_[compute_hash(keys[i]) >> shift_]);
      for (Index i = 0; i < count; ++i) {
        if (keys[i].size == ByteKey::kNullSize) [[unlikely]] {
          codes[start + i] = -1;
          ++null_count;
        } else {
          codes[start + i] = find_or_insert(keys[i]);
        }
      }
    }
    return null_count;
  }

  void release_slots() { std::vector<Slot>().swap(slots_); }

 private:
  struct Slot {
    std::uint64_t head = 0, tail = 0;
    std::int32_t size = -1;  // at most kInlineSize + 1; -1 for an empty slot
    Code code = -1;
  };

  Code find_or_insert(const ByteKey& key) {
    const auto size = static_cast<std::int32_t>(std::min(key.size, kInlineSize + 1));
    for (std::size_t index = compute_hash(key) >> shift_;; index = (index + 1) & index_mask_) {
      const Slot& slot = slots_[index];
      if (slot.head == key.head && slot.tail == key.tail && slot.size == size &&
          (size <= kInlineSize || keys_[slot.code] == std::string_view(key.data, key.size)))
          [[likely]] {
        return slot.code;
      }
      if (slot.size < 0) return insert(index, {key.head, key.tail, size}, key);
    }
  }

  [[gnu::noinline]] Code insert(std::size_t index, Slot slot, const ByteKey& key) {
    if (std::ssize(keys_) == std::numeric_limits<Code>::max())
      throw std::length_error("A column of labels may have at most 2,147,483,647 levels.");
    slot.code = static_cast<Code>(keys_.size());
    slots_[index] = slot;
    keys_.emplace_back(key.data, key.size);
    if (keys_.size() * (slots_.size() < kMaxSparseSlotCount ? 16 : 2) > slots_.size()) grow();
    return slot.code;
  }

  void grow() {
    const int bit_count = slots_.size() < kMaxSparseSlotCount / 2 ? 2 : 1;
    const auto previous = std::exchange(slots_, std::vector<Slot>(slots_.size() << bit_count));
    shift_ -= bit_count;
    index_mask_ = slots_.size() - 1;
    for (const Slot& slot : previous) {
      if (slot.size < 0) continue;
      ByteKey key{slot.head, slot.tail, nullptr, slot.size};
      if (slot.size > kInlineSize) {
        key.data = keys_[slot.code].data();
        key.size = std::ssize(keys_[slot.code]);
      }
      std::size_t index = compute_hash(key) >> shift_;
      while (slots_[index].size >= 0) index = (index + 1) & index_mask_;
      slots_[index] = slot;
    }
  }

  std::vector<Slot> slots_ = std::vector<Slot>(kMinSlotCount);
  std::size_t index_mask_ = kMinSlotCount - 1;
  int shift_ = 64 - std::countr_zero(kMinSlotCount);
  std::vector<std::string_view> keys_;
};

// Returns 8 bytes of `key` from `offset` on, padded with zeros, as a big-endian number.
std::uint64_t read_sort_word(std::string_view key, std::size_t offset) {
  std::uint64_t word = 0;
  for (std::size_t i = offset; i < offset + 8; ++i)
    word = word << 8 | (i < key.size() ? static_cast<unsigned char>(key[i]) : 0U);
  return word;
}

}  // namespace

std::vector<Code> argsort_bytes(const std::vector<std::string_view>& keys) {
  if (keys.empty()) return {};
  std::string_view prefix = keys.front();
  for (const std::string_view key : keys)
    prefix = prefix.substr(0, std::ranges::mismatch(prefix, key).in1 - prefix.begin());
  // The bytes after the common prefix decide most comparisons without a cache miss.
  std::vector<std::pair<std::uint64_t, Code>> entries;
  entries.reserve(keys.size());
  for (const std::string_view key : keys)
    entries.emplace_back(read_sort_word(key, prefix.size()), static_cast<Code>(entries.size()));
  std::ranges::sort(entries, [&](const auto& left, const auto& right) {
    return left.first != right.first ? left.first < right.first
                                     : keys[left.second] < keys[right.second];
  });
  std::vector<Code> order(keys.size());
  std::ranges::transform(entries, order.begin(), [](const auto& entry) { return entry.second; });
  return order;
}

Dictionary encode_bytes(const KeyReader& read_keys, const KeySorter& argsort, std::span<Code> codes,
                        const Context& context) {
  const Index row_count = std::ssize(codes);
  Index task_count = std::clamp<Index>(row_count / kMinTaskRowCount, 1, kMaxTaskCount);
  if (task_count > 1)
    task_count = std::min<Index>(task_count, resolve_thread_count(context.threads));
  const auto get_first_row = [&](Index task) { return row_count * task / task_count; };
  const auto get_codes = [&](Index task) {
    return codes.subspan(get_first_row(task), get_first_row(task + 1) - get_first_row(task));
  };
  std::vector<KeyTable> tables(task_count);
  std::atomic<Index> null_count = 0;
  parallel_for(task_count, context, [&](Index task) {
    KeyTable table;  // local, so that threads share no cache line
    null_count += table.encode_rows(read_keys, get_first_row(task), get_codes(task));
    if (task > 0) table.release_slots();
    tables[task] = std::move(table);
  });

  // merged_codes[task][code] is the code of that task's key in the first table.
  KeyTable& merged = tables.front();
  std::vector<std::vector<Code>> merged_codes(task_count);
  for (Index task = 0; task < task_count; ++task) {
    const std::vector<std::string_view>& keys = tables[task].get_keys();
    merged_codes[task].resize(keys.size());
    if (task == 0) {
      std::iota(merged_codes[0].begin(), merged_codes[0].end(), 0);
      continue;
    }
    const auto read_table_keys = [&](Index index, std::span<ByteKey> batch) {
      for (ByteKey& key : batch) {
        const std::string_view bytes = keys[index++];
        // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size is passed
        key = ByteKey::from_bytes(bytes.data(), std::ssize(bytes), std::ssize(bytes));
      }
    };
    merged.encode_rows(read_table_keys, 0, merged_codes[task]);
    tables[task] = KeyTable();
  }
  merged.release_slots();

  const std::vector<Code> order = argsort(merged.get_keys());
  Dictionary dictionary{std::vector<std::string_view>(order.size()), null_count};
  std::vector<Code> ranks(order.size());
  for (Index rank = 0; rank < std::ssize(order); ++rank) {
    ranks[order[rank]] = static_cast<Code>(rank);
    dictionary.keys[rank] = merged.get_keys()[order[rank]];
  }
  parallel_for(task_count, context, [&](Index task) {
    std::vector<Code>& table = merged_codes[task];
    for (Code& code : table) code = ranks[code];
    table.insert(table.begin(), -1);
    for (Code& code : get_codes(task)) code = table[code + 1];
  });
  return dictionary;
}

}  // namespace gramfit::detail
