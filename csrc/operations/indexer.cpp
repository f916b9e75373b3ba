// Sparse attention's indexer: scores every earlier token for each row, and lists the best.
#include <bit>
#include <numeric>

#include "kernels/cache_write.h"
#include "operation.h"

namespace selfright::SELFRIGHT_ISA {

constexpr int kTaskTokens = 1024;
// Rows are scored until their scores reach this many, and then ranked.
constexpr size_t kScoresAtOnce = size_t{1} << 20;
constexpr int kTileHeads = kTileVectors * kLanes;

// Scores tokens [first, end) for one row. A lane is a head.
template <class Cached>
void score_tokens(const PagedLayer& layer, const int32_t* pages, const float* q,
                  std::span<const float> weights, int first, int end, float* scores) {
  const int dim = layer.key_dim, width = layer.row_width();
  const int heads = round_up(int(weights.size()), kTileHeads);
  static thread_local Scratch scratch;
  float* keys = scratch.get<float>(size_t(kStrip) * width + size_t(dim + 1) * heads);
  float* queries = keys + kStrip * width;  // [dim][heads], and then a row of the heads' weights
  std::fill_n(queries, (dim + 1) * heads, 0.0f);
  for (size_t head = 0; head < weights.size(); ++head) {
    for (int d = 0; d < dim; ++d) queries[d * heads + head] = q[head * dim + d];
    queries[dim * heads + head] = weights[head];
  }

  for (int position = first; position < end; position += kStrip) {
    const StripPlace strip = layer.strip(pages, 0, position);
    const int tokens = std::min(kStrip, end - position);
    for (int i = 0; i < tokens * width; i += kLanes) {
      F32 key = load_cached(reinterpret_cast<const Cached*>(strip.values) + i);
      if constexpr (sizeof(Cached) == 1) key *= strip.scales[i / width];
      store(keys + i, key);
    }
    for_tiles<kTileRows>(tokens, [&](int token, auto count) INLINED {
      constexpr int kRows = count();
      F32 totals[kRows] = {};
      for (int head = 0; head < heads; head += kTileHeads) {
        const auto row = [&](int d, int v) INLINED {
          return load(queries + d * heads + head + v * kLanes);
        };
        Tile<kRows, kTileVectors> sums(nullptr, 0, false);
        for (int d = 0; d < dim; ++d) {
          sums.add_outer_product(keys + token * width + d, width,
                                 [&](int v) INLINED { return row(d, v); });
        }
        UNROLL for (int r = 0; r < kRows; ++r) {
          UNROLL for (int v = 0; v < kTileVectors; ++v) {
            totals[r] = fma(max(F32{}, sums.of[r][v]), row(dim, v), totals[r]);
          }
        }
      }
      for (int r = 0; r < kRows; ++r) scores[position + token + r] = sum_of_lanes(totals[r]);
    });
  }
}

// Writes the positions of the `count` highest scores, ascending.
inline void list_best(std::span<const float> scores, int count, float* positions) {
  // As integers they have one order, even with a NaN among them. The earlier ranks higher on a tie.
  const auto rank = [&](size_t position) {
    const uint32_t bits = std::bit_cast<uint32_t>(scores[position] + 0.0f);
    return uint64_t(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~uint32_t(position);
  };
  static thread_local Scratch scratch;
  uint64_t* ranks = scratch.get<uint64_t>(scores.size());
  for (size_t i = 0; i < scores.size(); ++i) ranks[i] = rank(i);
  uint64_t* least = ranks + scores.size() - count;
  std::nth_element(ranks, least, ranks + scores.size());
  for (size_t i = 0; i < scores.size(); ++i) {
    if (rank(i) >= *least) *positions++ = float(i);
  }
}

template <class Cached>
void select_from(Step& step, View q, View k, View weights, const PagedLayer& layer, View out) {
  const Batch& batch = step.batch;
  write_rows<Cached>(step.pool, batch, layer, k, {});
  const auto context = [&](int row) { return batch.positions[row] + 1; };
  // A row that takes all of its context needs no scores.
  const auto scored = [&](int row) { return context(row) > out.width ? context(row) : 0; };

  for (int first = 0, end = 0; first < out.rows; first = end) {
    std::vector<size_t> starts = {0};  // of each row's scores
    std::vector<std::pair<int, int>> tasks;
    for (; end < out.rows && starts.back() < kScoresAtOnce; ++end) {
      starts.push_back(starts.back() + scored(end));
      for (int token = 0; token < scored(end); token += kTaskTokens) tasks.emplace_back(end, token);
    }
    static thread_local Scratch scratch;
    float* scores = scratch.get<float>(starts.back());
    step.pool.run(tasks.size(), [&](size_t task) {
      const auto [row, token] = tasks[task];
      score_tokens<Cached>(layer, layer.pages_of(batch.sequence_of[row]), q.row(row),
                           {weights.row(row), size_t(weights.width)}, token,
                           std::min(token + kTaskTokens, context(row)),
                           scores + starts[row - first]);
    });
    step.pool.run(end - first, [&](size_t index) {
      const int row = first + int(index);
      float* to = out.row(row);
      if (const size_t count = scored(row)) {
        return list_best({scores + starts[index], count}, out.width, to);
      }
      std::iota(to, to + context(row), 0.0f);
      std::fill(to + context(row), to + out.width, -1.0f);
    });
  }
}

void select_for_attention(Step& step, View q, View k, View weights, int, const PagedLayer& layer,
                          View out) {
  with_cached(layer,
              [&]<class Cached>(Cached) { select_from<Cached>(step, q, k, weights, layer, out); });
}
OPERATION(select_for_attention);

}  // namespace selfright::SELFRIGHT_ISA
