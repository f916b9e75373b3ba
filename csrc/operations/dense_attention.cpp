// Attention within whole sequences, as encoders and vision towers have it.
//
// A lane is a query. Keys and values are then read where they lie, one number at a time, and the
// softmax never looks across lanes. Each query takes the keys in runs that are fixed by position.
#include "kernels/prefetch.h"
#include "operation.h"
#include "simd/math.h"

namespace selfright::SELFRIGHT_ISA {
namespace dense {

constexpr int kQueries = kTileVectors * kLanes;  // in a tile
constexpr int kTaskTiles = 128 / kQueries;       // that pass over a run while it is in cache
constexpr int kRun = 64;                         // keys

struct Heads {
  auto fields() { return std::tie(heads, kv_heads, head_dim, scale, window); }

  int heads;
  int kv_heads;
  int head_dim;
  float scale;
  int window;
};

// One head of one sequence.
struct Head {
  View q, k, v, out, reach;
  const float* bias;  // the middle of its table, which runs from -radius to radius
  int radius;
};

// Each number of kLanes vectors changes places with its mirror image in the diagonal.
template <int kDistance = kLanes / 2>
INLINE void transpose(F32 (&x)[kLanes]) {
  const auto exchange = []<int... kLane>(F32& a, F32& b, std::integer_sequence<int, kLane...>) {
    const F32 low = SHUFFLE(I32, a, b, (kLane & kDistance ? kLane + kLanes - kDistance : kLane)...);
    b = SHUFFLE(I32, a, b, (kLane & kDistance ? kLane + kLanes : kLane + kDistance)...);
    a = low;
  };
  UNROLL for (int pair = 0; pair < kLanes / 2; ++pair) {
    const int i = pair + (pair & -kDistance);
    exchange(x[i], x[i + kDistance], std::make_integer_sequence<int, kLanes>());
  }
  if constexpr (kDistance > 1) transpose<kDistance / 2>(x);
}

// Up to kQueries consecutive queries, and their results so far.
class QueryTile {
 public:
  static size_t floats(int head_dim) { return 2 * size_t(round_up(head_dim, kLanes)) * kQueries; }

  void begin(const Head& head, int first, float scale, float* room) {
    first_ = first;
    count_ = std::min(kQueries, head.q.rows - first);
    queries_ = room;
    sums_ = room + floats(head.q.width) / 2;
    first_key_ = head.k.rows;
    end_key_ = 0;
    for (int lane = 0; lane < count_; lane += kLanes) {
      // Lanes past the end repeat the last query.
      const auto row = [&](int i) INLINED { return first + std::min(lane + i, count_ - 1); };
      for_lanes(head.q.width, [&](Lanes lanes) INLINED {
        F32 block[kLanes];
        UNROLL for (int i = 0; i < kLanes; ++i) block[i] = lanes.load(head.q.row(row(i)));
        transpose(block);
        UNROLL for (int i = 0; i < kLanes; ++i) {
          store(queries_ + (lanes.index + i) * kQueries + lane, block[i] * scale);
          store(sums_ + (lanes.index + i) * kQueries + lane, F32{});
        }
      });
      // Finite, so that a run of which a query sees nothing changes nothing.
      peaks_[lane / kLanes] = splat(std::numeric_limits<float>::lowest());
      totals_[lane / kLanes] = F32{};
      for (int i = 0; head.reach.data && i < kLanes; ++i) note_reach(head, row(i), lane + i);
    }
    if (!head.reach.data) std::swap(first_key_, end_key_);
  }

  int first_key() const { return first_key_; }
  int end_key() const { return end_key_; }

  void attend(const Head& head, int run) {
    const int first = std::max(run, first_key_), keys = std::min(run + kRun, end_key_) - first;
    if (keys <= 0) return;
    with_constant<kTileVectors>(divide_up(count_, kLanes), [&](auto vectors) INLINED {
      alignas(kCacheLine) float scores[(kRun + kSweepVectors) * kQueries];
      score<vectors()>(head.k.slice(first, keys), scores);
      if (head.bias) add_bias(head, first, keys, scores);
      F32 shrink[vectors()];
      for (int v = 0; v < vectors(); ++v) {
        if (head.reach.data) mask(v, first, keys, scores + v * kLanes);
        shrink[v] = weigh(v, keys, scores + v * kLanes);
      }
      mix<vectors()>(head.v.slice(first, keys), scores, shrink);
    });
  }

  void finish(const Head& head) const {
    for (int lane = 0; lane < count_; lane += kLanes) {
      const F32 inverse = 1.0f / totals_[lane / kLanes];
      for_lanes(head.out.width, [&](Lanes lanes) INLINED {
        F32 block[kLanes];
        UNROLL for (int i = 0; i < kLanes; ++i) {
          block[i] = load(sums_ + (lanes.index + i) * kQueries + lane) * inverse;
        }
        transpose(block);
        for (int i = 0; i < std::min(kLanes, count_ - lane); ++i) {
          lanes.store(head.out.row(first_ + lane + i), block[i]);
        }
      });
    }
  }

 private:
  void note_reach(const Head& head, int row, int lane) {
    // The counts are data, which nothing has checked.
    const auto count = [&](int side, int most) {
      const double given = head.reach.row(row)[side];
      return given > 0 ? int(std::min<double>(given, most)) : 0;
    };
    firsts_[lane] = row - count(0, row);
    ends_[lane] = row + 1 + count(1, head.k.rows - 1 - row);
    first_key_ = std::min(first_key_, firsts_[lane]);
    end_key_ = std::max(end_key_, ends_[lane]);
  }

  // Writes [keys][kQueries].
  template <int kVectors>
  __attribute__((noinline)) void score(const View k, float* scores) const {
    const float* const queries = queries_;
    for_tiles<kTileRows>(k.rows, [&](int first, auto count) INLINED {
      Tile<count(), kVectors> sums(nullptr, 0, false);
      for (int d = 0; d < k.width; ++d) {
        sums.add_outer_product(pinned_address(k.row(first) + d), k.stride, [&](int v) INLINED {
          return load(queries + d * kQueries + v * kLanes);
        });
      }
      sums.save(scores + first * kQueries, kQueries);
    });
  }

  void add_bias(const Head& head, int first, int keys, float* scores) const {
    float falling[kRun + kQueries];  // from the last key's distance to the first query
    for (int i = 0; i < keys + kQueries; ++i) {
      falling[i] = head.bias[std::clamp(first + keys - 1 - first_ - i, -head.radius, head.radius)];
    }
    for (int t = 0; t < keys; ++t, scores += kQueries) {
      for (int lane = 0; lane < count_; lane += kLanes) {
        store(scores + lane, load(scores + lane) + load(falling + keys - 1 - t + lane));
      }
    }
  }

  void mask(int v, int first, int keys, float* scores) const {
    const I32 firsts = load<I32>(firsts_ + v * kLanes), ends = load<I32>(ends_ + v * kLanes);
    for (int t = first; t < first + keys; ++t, scores += kQueries) {
      store(scores, (firsts <= t) & (ends > t) ? load(scores) : splat(-kInfinity));
    }
  }

  // Scores to weights. Returns the factor that brings earlier runs' sums to the same scale.
  __attribute__((noinline)) F32 weigh(int v, int keys, float* scores) {
    UNROLL for (int i = 0; i < kSweepVectors; ++i) {
      store(scores + (keys + i) * kQueries, splat(-kInfinity));
    }
    F32 peaks[kSweepVectors];
    std::fill_n(peaks, kSweepVectors, peaks_[v]);
    for (int t = 0; t < keys; t += kSweepVectors) {
      UNROLL for (int i = 0; i < kSweepVectors; ++i) {
        peaks[i] = max(load(scores + (t + i) * kQueries), peaks[i]);
      }
    }
    F32 peak = peaks[0], total = {};
    UNROLL for (const F32 other : peaks) peak = max(other, peak);
    for (int t = 0; t < keys; t += kSweepVectors, scores += kSweepVectors * kQueries) {
      F32 weights[kSweepVectors];
      UNROLL for (int i = 0; i < kSweepVectors; ++i) weights[i] = load(scores + i * kQueries) - peak;
      exp_of_negatives(weights);
      UNROLL for (int i = 0; i < kSweepVectors; ++i) {
        total += weights[i];
        store(scores + i * kQueries, weights[i]);
      }
    }
    const F32 shrink = exp(std::exchange(peaks_[v], peak) - peak);
    totals_[v] = fma(totals_[v], shrink, total);
    return shrink;
  }

  template <int kVectors>
  __attribute__((noinline)) void mix(const View values, const float* weights, const F32* shrink) {
    for_tiles<kTileRows>(values.width, [&](int d, auto count) INLINED {
      Tile<count(), kVectors> sums(sums_ + d * kQueries, kQueries, true);
      UNROLL for (F32(&row)[kVectors] : sums.of) {
        UNROLL for (int v = 0; v < kVectors; ++v) row[v] *= shrink[v];
      }
      for (int t = 0; t < values.rows; ++t) {
        sums.add_outer_product(values.row(t) + d, 1, [&](int v) INLINED {
          return load(weights + t * kQueries + v * kLanes);
        });
      }
      sums.save(sums_ + d * kQueries, kQueries);
    });
  }

  F32 peaks_[kTileVectors];
  F32 totals_[kTileVectors];
  int32_t firsts_[kQueries];  // of the keys that each query sees, if it has a reach
  int32_t ends_[kQueries];
  float* queries_;  // [head_dim][kQueries], as are the sums
  float* sums_;
  int first_;
  int count_;
  int first_key_;  // of those that any query sees
  int end_key_;
};

INLINE void prefetch_rows(View x, int first, int end) {
  for (int row = first; row < std::min(end, x.rows); ++row) prefetch_floats(x.row(row), x.width);
}

// For the queries of one task, which start at `first`.
inline void attend(const Head& head, int first, float scale) {
  static thread_local Scratch scratch;
  const size_t floats = QueryTile::floats(head.q.width);
  float* room = scratch.get<float>(kTaskTiles * floats);
  const int count = std::min(kTaskTiles, divide_up(head.q.rows - first, kQueries));
  for (const View& x : {head.q, head.out}) prefetch_rows(x, first, first + count * kQueries);
  QueryTile tiles[kTaskTiles];
  int first_key = head.k.rows, end_key = 0;
  for (int i = 0; i < count; ++i) {
    tiles[i].begin(head, first + i * kQueries, scale, room + i * floats);
    first_key = std::min(first_key, tiles[i].first_key());
    end_key = std::max(end_key, tiles[i].end_key());
  }
  int fetched = first_key;
  for (int run = first_key / kRun * kRun; run < end_key; run += kRun) {
    for (int i = 0; i < count; ++i) {
      const int ahead = std::min(run + kRun + kRun * (i + 1) / count, end_key);
      for (const View& x : {head.k, head.v}) prefetch_rows(x, fetched, ahead);
      fetched = ahead;
      tiles[i].attend(head, run);
    }
  }
  for (int i = 0; i < count; ++i) tiles[i].finish(head);
}

}  // namespace dense

void dense_attention(Step& step, View q, View k, View v, dense::Heads spec,
                     std::span<const float> distance_bias, View reach, View out) {
  constexpr int kTaskQueries = dense::kTaskTiles * dense::kQueries;
  const Batch::Ints starts = step.batch.row_starts;
  std::vector<size_t> first_tasks{0};
  for (size_t i = 1; i < starts.size(); ++i) {
    const size_t parts = divide_up(starts[i] - starts[i - 1], kTaskQueries);
    first_tasks.push_back(first_tasks.back() + parts * spec.heads);
  }
  const int radius = int(distance_bias.size() / spec.heads / 2);
  step.pool.run(first_tasks.back(), [&](size_t task) {
    const size_t sequence =
        std::upper_bound(first_tasks.begin(), first_tasks.end(), task) - first_tasks.begin() - 1;
    const int start = starts[sequence], rows = starts[sequence + 1] - start;
    const int parts = divide_up(rows, kTaskQueries), own = int(task - first_tasks[sequence]);
    const int head = own / parts, kv_head = head / (spec.heads / spec.kv_heads);
    const auto of = [&](View x, int index) {
      return x.slice(start, rows).columns(index * spec.head_dim, spec.head_dim);
    };
    const float* bias = distance_bias.data();
    dense::attend({of(q, head), of(k, kv_head), of(v, kv_head), of(out, head),
                   reach.data ? reach.slice(start, rows) : reach,
                   bias ? bias + size_t(head) * (2 * radius + 1) + radius : nullptr, radius},
                  own % parts * kTaskQueries, spec.scale);
  });
}
OPERATION(dense_attention);

}  // namespace selfright::SELFRIGHT_ISA
