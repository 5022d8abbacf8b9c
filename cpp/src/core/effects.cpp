#include "core/effects.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <utility>

#include "runtime/dispatch.hpp"
#include "runtime/memory.hpp"

namespace gramfit::detail {
namespace {

constexpr Index kValuesPerTask = Index{1} << 16;
constexpr Index kMaxCachedValues = Index{1} << 15;
constexpr Index kMinCellsPerTask = Index{1} << 15;
constexpr Index kMaxReductionTasks = 16;
constexpr std::int32_t kMaxMultiplicity = 8;
constexpr Index kLowBits = 2047;

using Tile = std::array<double, kEffectTileRows>;

// Returns `count` values of `column` from row `start`: in place, or converted into `buffer`.
const double* read_tile(const Column& column, Index start, Index count, Tile& buffer) {
  if (column.type == Type::float64 && column.stride == sizeof(double)) {
    return reinterpret_cast<const double*>(column.data) + start;
  }
  for (Index i = 0; i < count; ++i) buffer[i] = get_value(column, start + i);
  return buffer.data();
}

void subtract_compensated(const Column& column, Index index, Index start, Index count,
                          std::span<const TileEffect> effects, double* high, double* low) {
  for (Index i = 0; i < count; ++i) {
    double total = get_value(column, start + i);
    double error = 0.0;
    const auto add_exactly = [](double& sum, double addend) {
      const double previous = std::exchange(sum, sum + addend);
      const double virtual_addend = sum - previous;
      return (previous - (sum - virtual_addend)) + (addend - virtual_addend);
    };
    if (column.type == Type::int64 || column.type == Type::uint64) {
      const Index bits = *reinterpret_cast<const Index*>(column.data + (start + i) * column.stride);
      const Index high_bits = bits & ~kLowBits;
      total = column.type == Type::int64
                  ? static_cast<double>(high_bits)
                  : static_cast<double>(static_cast<std::uint64_t>(high_bits));
      error = add_exactly(total, static_cast<double>(bits & kLowBits));
    }
    for (const TileEffect& effect : effects) {
      error += add_exactly(total, -effect.values[effect.offsets[i] + index]);
      error = add_exactly(total, error);
    }
    high[i] = total;
    low[i] = error;
  }
}

// Runs work(first group, end group, sums) on ranges of groups with equally many cells. Their number
// depends on the shape alone, and is small enough that merging `size` sums costs little.
void reduce_groups(const CellGroups& groups, Index size, Index merge_cost, const Context& context,
                   const std::function<void(Index, Index, double*)>& work,
                   const std::function<void(const double*)>& merge) {
  const Index cell_count = groups.offsets[groups.group_count];
  const auto task_count =
      static_cast<Index>(std::bit_floor(static_cast<std::uint64_t>(std::clamp<Index>(
          cell_count / std::max(kMinCellsPerTask, merge_cost), 1, kMaxReductionTasks))));
  const auto find_first_group = [&](Index task) {
    if (task == task_count) return groups.group_count;
    const Index* const end = groups.offsets + groups.group_count;
    return static_cast<Index>(
        std::lower_bound(groups.offsets, end, cell_count * task / task_count) - groups.offsets);
  };
  ordered_reduce(
      task_count, size, context,
      [&](Index task, double* sums) {
        work(find_first_group(task), find_first_group(task + 1), sums);
      },
      merge);
}

struct Edge {
  std::int32_t level;
  std::int32_t multiplicity;  // the number of parallel edges that share `weight`
  double weight;
};

// The edges of one vertex, with parallel edges merged.
class Star {
 public:
  explicit Star(Index level_count) : index_by_level_(level_count, -1) {}

  void add_edge(std::int32_t level, double weight, std::int32_t multiplicity = 0) {
    std::int32_t& index = index_by_level_[level];
    if (index < 0) {
      index = static_cast<std::int32_t>(edges.size());
      edges.push_back({level, 0, 0.0});
    }
    edges[index].weight += weight;
    edges[index].multiplicity += multiplicity;
  }

  void clear() {
    for (const Edge& edge : edges) index_by_level_[edge.level] = -1;
    edges.clear();
  }

  std::vector<Edge> edges;

 private:
  std::vector<std::int32_t> index_by_level_;
};

// A graph that stores each edge at its lower endpoint.
class SampledGraph {
 public:
  explicit SampledGraph(Index level_count) : edges(level_count) {}

  // Adds a random graph whose expectation is the clique that eliminating the center of `star`
  // leaves. Returns the total weight of the star.
  double sample_clique(std::vector<Edge>& star) {
    std::ranges::sort(star, [](const Edge& a, const Edge& b) {
      return a.weight != b.weight ? a.weight < b.weight : a.level < b.level;
    });
    cumulative_.clear();
    double total = 0.0;
    for (const Edge& edge : star) cumulative_.push_back(total += edge.weight);
    for (Index i = 0; i + 1 < std::ssize(star); ++i) {
      const double remainder = total - cumulative_[i];
      const std::int32_t sample_count = std::clamp(star[i].multiplicity, 1, kMaxMultiplicity);
      const double weight = star[i].weight * remainder / (total * sample_count);
      state_ = state_ * 6364136223846793005U + 1442695040888963407U;
      const double offset = static_cast<double>(state_ >> 11U) * 0x1p-53;
      for (std::int32_t sample = 0; sample < sample_count; ++sample) {
        const double position = cumulative_[i] + (sample + offset) * (remainder / sample_count);
        Index j = i + 1;
        for (Index length = std::ssize(star) - j; length > 1; length -= length / 2) {
          j += cumulative_[j + length / 2 - 1] <= position ? length / 2 : 0;
        }
        const auto [lower, upper] = std::minmax(star[i].level, star[j].level);
        if (weight > 0) edges[lower].push_back({upper, 1, weight});
      }
    }
    return total;
  }

  // Splits the edges into as many parallel ones as `capacity` allows.
  void split_edges(Index capacity) {
    Index edge_count = 1;
    for (const auto& list : edges) edge_count += std::ssize(list);
    const auto multiplicity = std::clamp<Index>(capacity / edge_count, 1, kMaxMultiplicity);
    for (auto& list : edges) {
      for (Edge& edge : list) edge.multiplicity = static_cast<std::int32_t>(multiplicity);
    }
  }

  std::vector<std::vector<Edge>> edges;

 private:
  std::vector<double> cumulative_;
  std::uint64_t state_ = 0;
};

}  // namespace

void subtract_effects(const RowBlock& row_block, std::span<const EffectValues> effects,
                      double* high, double* low, const Context& context) {
  const Index rows = row_block.rows;
  const Index width = row_block.width();
  if (width == 0) return;
  const Index task_rows = round_up(divide_up(kValuesPerTask, width), kEffectTileRows);
  parallel_for(divide_up(rows, task_rows), context, [&](Index task) {
    std::vector<TileEffect> tiles(effects.size());
    std::vector<Tile> buffers(width);
    std::vector<const double*> inputs(width);
    const auto advance_offsets = [&](Index start) {
      for (std::size_t e = 0; e < effects.size(); ++e) {
        const auto [codes, values, level_count] = effects[e];
        tiles[e].values = values;
        tiles[e].prefetches = level_count * width > kMaxCachedValues;
        Index* const next = tiles[e].offsets + kEffectTileRows;
        std::copy_n(next, kEffectTileRows, tiles[e].offsets);
        const Index count = std::min(kEffectTileRows, rows - start);
        for (Index i = 0; i < count; ++i) {
          const Index code = static_cast<std::uint32_t>(codes[start + i]);
          next[i] = std::min(code, level_count - 1) * width;
        }
      }
    };
    const Index end = std::min(rows, (task + 1) * task_rows);
    advance_offsets(task * task_rows);
    for (Index start = task * task_rows; start < end; start += kEffectTileRows) {
      const Index count = std::min(kEffectTileRows, end - start);
      advance_offsets(start + kEffectTileRows);
      for (Index j = 0; j < width; ++j) {
        const Column& column = row_block.columns[j];
        const Index offset = j * rows + start;
        if (low != nullptr) {
          subtract_compensated(column, j, start, count, tiles, high + offset, low + offset);
        } else {
          inputs[j] = read_tile(column, start, count, buffers[j]);
        }
      }
      if (low != nullptr) continue;
      dispatch([&]<Isa isa> {
        subtract_tile<isa>(inputs.data(), width, count, tiles.data(), std::ssize(tiles),
                           high + start, rows);
      });
    }
  });
}

bool label_components(std::span<const std::int32_t> left, std::span<const std::int32_t> right,
                      Index left_count, std::span<std::int32_t> labels) {
  std::iota(labels.begin(), labels.end(), 0);
  const auto find_root = [&](Index vertex) {
    while (labels[vertex] != vertex) vertex = labels[vertex] = labels[labels[vertex]];
    return static_cast<std::int32_t>(vertex);
  };
  Index component_count = std::ssize(labels);
  for (std::size_t i = 0; i < left.size() && component_count > 1; ++i) {
    const Index vertex = left_count + right[i];
    if (left[i] < 0 || left[i] >= left_count || right[i] < 0 || vertex >= std::ssize(labels)) {
      return false;
    }
    if (labels[left[i]] == labels[vertex]) continue;
    const std::int32_t first = find_root(left[i]);
    const std::int32_t second = find_root(vertex);
    labels[std::max(first, second)] = std::min(first, second);
    component_count -= first != second ? 1 : 0;
  }
  for (std::int32_t& label : labels) label = labels[label];
  return true;
}

bool group_cells(std::span<const std::int32_t> group_codes, std::span<const EffectCodes> effects,
                 const double* weights, std::span<Index> offsets, std::int32_t* levels,
                 double* sorted_weights) {
  std::ranges::fill(offsets, 0);
  const std::span<Index> next = offsets.subspan(1);  // each ends as the start of the next group
  for (const std::int32_t group : group_codes) {
    if (static_cast<std::uint32_t>(group) >= next.size()) return false;
    ++next[group];
  }
  std::exclusive_scan(next.begin(), next.end(), next.begin(), Index{0});
  for (std::size_t cell = 0; cell < group_codes.size(); ++cell) {
    const Index position = next[group_codes[cell]]++;
    std::int32_t* output = levels + position * std::ssize(effects);
    for (const auto& [codes, level_by_code] : effects) {
      if (static_cast<std::uint32_t>(codes[cell]) >= level_by_code.size()) return false;
      *output++ = level_by_code[codes[cell]];
    }
    if (weights != nullptr) sorted_weights[position] = weights[cell];
  }
  return true;
}

void apply_schur(const CellGroups& groups, const SchurOperands& operands, const Context& context) {
  const Index width = operands.width;
  const Index stride = round_up(width, kSchurLanes);
  const Index size = groups.level_count * stride;
  const Scratch padded(size);
  std::fill_n(padded.data(), size, 0.0);
  for (Index level = 0; level < groups.level_count; ++level) {
    std::copy_n(operands.values + level * width, width, padded.data() + level * stride);
  }
  std::fill_n(operands.products, groups.level_count * width, 0.0);
  reduce_groups(
      groups, size, 32 * groups.level_count, context,
      [&](Index begin, Index end, double* sums) {
        const SchurOperands local{padded.data(),         sums,  operands.group_sums,
                                  operands.group_values, width, stride};
        dispatch([&]<Isa isa> { apply_schur<isa>(groups, local, begin, end); });
      },
      [&](const double* sums) {
        for (Index level = 0; level < groups.level_count; ++level) {
          for (Index j = 0; j < width; ++j) {
            operands.products[level * width + j] += sums[level * stride + j];
          }
        }
      });
}

void compute_schur_matrix(const CellGroups& groups, double* matrix, const Context& context) {
  const Index size = groups.level_count;
  const Index effect_count = groups.effect_count;
  std::fill_n(matrix, size * size, 0.0);
  // Each pair of levels is added on one side of the diagonal. The merge symmetrizes.
  const auto add_groups = [&](Index begin, Index end, double* sums) {
    Star star(size);
    for (Index group = begin; group < end; ++group, star.clear()) {
      double total = 0.0;
      for (Index cell = groups.offsets[group]; cell < groups.offsets[group + 1]; ++cell) {
        const double weight = groups.weights != nullptr ? groups.weights[cell] : 1.0;
        const std::int32_t* const levels = groups.levels + cell * effect_count;
        total += weight;
        for (Index a = 0; a < effect_count; ++a) {
          star.add_edge(levels[a], weight);
          for (Index b = 0; b < a; ++b) sums[levels[a] * size + levels[b]] += weight;
        }
      }
      for (Index a = 0; a < std::ssize(star.edges); ++a) {
        const auto [level, multiplicity, weight] = star.edges[a];
        double* const row = sums + level * size;
        const double share = weight / total;
        row[level] += share * (total - weight) / 2;
        for (Index b = 0; b < a; ++b) row[star.edges[b].level] -= share * star.edges[b].weight;
      }
    }
  };
  reduce_groups(groups, size * size, size * size / 4, context, add_groups, [&](const double* sums) {
    for (Index a = 0; a < size; ++a) {
      for (Index b = 0; b < size; ++b) {
        matrix[a * size + b] += sums[a * size + b] + sums[b * size + a];
      }
    }
  });
}

LaplacianFactor factorize_laplacian(const CellGroups& groups) {
  SampledGraph graph(groups.level_count);
  Star star(groups.level_count);
  for (Index group = 0; group < groups.group_count; ++group, star.clear()) {
    for (Index cell = groups.offsets[group]; cell < groups.offsets[group + 1]; ++cell) {
      star.add_edge(groups.levels[cell], groups.weights != nullptr ? groups.weights[cell] : 1.0);
    }
    graph.sample_clique(star.edges);
  }
  graph.split_edges(groups.offsets[groups.group_count]);
  LaplacianFactor factor;
  for (Index level = 0; level < groups.level_count; ++level, star.clear()) {
    for (const Edge& edge : std::exchange(graph.edges[level], {})) {
      star.add_edge(edge.level, edge.weight, edge.multiplicity);
    }
    const double pivot = graph.sample_clique(star.edges);
    const double inverse = pivot > 0 ? 1 / pivot : 0.0;
    for (const Edge& edge : star.edges) {
      factor.neighbors.push_back(edge.level);
      factor.multipliers.push_back(edge.weight * inverse);
    }
    factor.offsets.push_back(std::ssize(factor.neighbors));
    factor.inverse_pivots.push_back(inverse);
  }
  return factor;
}

void solve_laplacian(const CellGroups& factor, const double* inverse_pivots, Index width,
                     double* values) {
  const auto add_multiple = [&](Index entry, Index from, Index to) {
    const double multiplier = factor.weights[entry];
    for (Index j = 0; j < width; ++j) {
      values[to * width + j] += multiplier * values[from * width + j];
    }
  };
  for (Index level = 0; level < factor.group_count; ++level) {
    for (Index entry = factor.offsets[level]; entry < factor.offsets[level + 1]; ++entry) {
      add_multiple(entry, level, factor.levels[entry]);
    }
  }
  for (Index level = factor.group_count - 1; level >= 0; --level) {
    for (Index j = 0; j < width; ++j) values[level * width + j] *= inverse_pivots[level];
    for (Index entry = factor.offsets[level]; entry < factor.offsets[level + 1]; ++entry) {
      add_multiple(entry, factor.levels[entry], level);
    }
  }
}

}  // namespace gramfit::detail
