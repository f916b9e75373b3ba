// Attention of a few query rows over one span of the context.
//
// Spans are fixed by absolute position. Each yields its own maximum, sum and output for a row, and
// these merge in position order, so it makes no difference who computes which span, or when.
#pragma once

#include "kernels/cache_write.h"
#include "kernels/prefetch.h"
#include "simd/math.h"

namespace selfright::SELFRIGHT_ISA {

constexpr int kSpan = 256;
constexpr int kSpanStrips = kSpan / kStrip;
constexpr int kStripVectors = kStrip / kLanes;
constexpr int kWideTile = 4;  // vectors, for few rows: more sums in flight hide the FMA's latency
constexpr int kTileStrips = std::max(2, kWideTile / kStripVectors);
// A tile reads its strips side by side, so the last one must be on its way well before it starts.
// From much further ahead, they would leave the first-level cache before they are read.
constexpr int kStripsAhead = kTileStrips * 3 / 2;
constexpr int kNextSpanStrips = 2 * kStripsAhead;  // fetching gains on reading during the softmax
constexpr int kScoreStride = kSpan + kWideTile * kLanes;

// Tokens [first, end).
struct Range {
  bool empty() const { return first >= end; }
  Range within_span(int span) const {
    return {std::max(first - span * kSpan, 0), std::min(end - span * kSpan, kSpan)};
  }

  Range within(Range other) const {
    return {std::max(first, other.first), std::min(end, other.end)};
  }
  Range in_whole_strips() const { return {first / kStrip * kStrip, round_up(end, kStrip)}; }

  int first;
  int end;
};

// The tokens of a span that any of `count` rows sees.
INLINE Range covering(const Range* ranges, int count) {
  Range all{kSpan, 0};
  for (int r = 0; r < count; ++r) {
    if (ranges[r].empty()) continue;
    all = {std::min(all.first, ranges[r].first), std::max(all.end, ranges[r].end)};
  }
  return all;
}

// Some tokens of one head of a sequence, counted from the sequence's start.
struct Tokens {
  const int32_t* pages;
  int head;
  Range range;
};

constexpr int kWidenedLine = kWideVectors * kLanes;  // floats
constexpr int kWidenedTokens = 4096 / kWidenedLine;  // of values, to stay in the first-level cache

// sums[r] += scalars[r][i] * lines[i], for each of `count` widened lines in order.
template <int kRows, int kVectors>
__attribute__((noinline)) void add_lines(const float* scalars, size_t stride, const float* lines,
                                         int count, float* sums, size_t sums_stride, bool resume) {
  Tile<kRows, kVectors> tile(sums, sums_stride, resume);
  for (const float* const end = scalars + count; scalars != end; ++scalars, lines += kWidenedLine) {
    tile.add_outer_product(pinned_address(scalars), stride,
                           [&](int v) INLINED { return load(lines + v * kLanes); });
  }
  tile.save(sums, sums_stride);
}

// What one query adds to a token's score, by how far the token is from it.
struct DistanceBias {
  void add_to(float* scores, Range seen) const {
    int t = seen.first;
    const float before = table[-radius], after = table[radius];
    for (const int end = std::min(seen.end, query - radius); t < end; ++t) scores[t] += before;
    for (const int end = std::min(seen.end, query + radius); t < end; ++t) {
      scores[t] += table[t - query];
    }
    for (; t < seen.end; ++t) scores[t] += after;
  }

  const float* table = nullptr;  // its middle: the entries run from -radius to radius
  int radius = 0;
  int query = 0;  // counted from the span's start
};

// One row's result so far: padded outputs, then the maximum score and the sum of weights.
struct Partial {
  static size_t floats(const PagedLayer& layer) {
    return round_up(layer.value_dim, kStrip) + kStrip;
  }

  float& peak() const { return data[size - 2]; }
  float& total() const { return data[size - 1]; }
  bool empty() const { return total() == 0; }

  void merge(Partial later) const {
    if (later.empty()) return;
    if (empty()) {
      std::copy_n(later.data, size, data);
      return;
    }
    const float new_peak = std::max(peak(), later.peak());
    const F32 ours = exp(splat(peak() - new_peak));
    const F32 theirs = exp(splat(later.peak() - new_peak));
    for (size_t i = 0; i < size - kStrip; i += kLanes) {
      store(data + i, fma(load(later.data + i), theirs, load(data + i) * ours));
    }
    total() = total() * ours[0] + later.total() * theirs[0];
    peak() = new_peak;
  }

  float* data;
  size_t size;
};

template <class Cached>
class Span {
 public:
  // `context` covers every row that will attend, and `following` is what the thread will probably
  // read after it. `layer` is a copy, so it stays in registers.
  Span(const PagedLayer layer, const Tokens context, int span, Tokens following = {})
      : key_dim_(layer.key_dim),
        row_width_(layer.row_width()),
        output_width_(round_up(layer.value_dim, kStrip)) {
    const Range used = context.range.within_span(span);
    const int first = used.first / kStrip;
    const int end = divide_up(used.end, kStrip);
    static thread_local Scratch scratch;
    Cached* transposed = scratch.get<Cached>(layer.latent ? size_t(kSpan) * key_dim_ : 0);
    for (int s = first; s < end; ++s) {
      const int position = span * kSpan + s * kStrip;
      const StripPlace strip = layer.strip(context.pages, context.head, position);
      Strip& entry = strips_[s];
      entry.keys = reinterpret_cast<const Cached*>(strip.keys);
      entry.values = reinterpret_cast<const Cached*>(strip.values);
      entry.scales = strip.scales;
      if (layer.latent) {
        Cached* keys = transposed + size_t(s) * kStrip * key_dim_;
        for (int d = 0; d < key_dim_; ++d) {
          for (int t = 0; t < kStrip; ++t) keys[d * kStrip + t] = entry.values[t * row_width_ + d];
        }
        entry.keys = keys;
      }
    }
    // Memory is read as all the keys, then all the values, then the next span.
    const size_t key_bytes = sizeof(Cached) * kStrip * key_dim_;
    Lookahead::Piece* piece = reading_order_ + first;
    for (int s = first; s < end; ++s) *piece++ = {strips_[s].keys, key_bytes};
    for (int s = first; s < end; ++s) *piece++ = {strips_[s].values, layer.value_bytes()};
    if (const Range rest{(span + 1) * kSpan, context.range.end}; !rest.empty()) {
      following = {context.pages, context.head, rest};
    }
    const int start = following.range.in_whole_strips().first;
    const int stop = std::min(following.range.end, start + kNextSpanStrips * kStrip);
    for (int position = start; position < stop; position += kStrip) {
      *piece++ = {layer.strip(following.pages, following.head, position).keys, key_bytes};
    }
    std::fill_n(piece, kStripsAhead + 1, Lookahead::Piece{strips_[first].keys, key_bytes, true});
    // A wide tile may overhang; what it scores there is never read.
    std::fill(strips_ + end, std::end(strips_), strips_[end - 1]);
  }

  // Query r sees ranges[r], counted from the span's start, and writes partials + r * stride.
  template <int kRows>
  __attribute__((noinline)) void attend(const float* queries, const Range* ranges,
                                        const DistanceBias* biases, float* partials,
                                        size_t stride) const {
    constexpr int kVectors = kRows * kWideTile <= kAccumulators ? kWideTile : kTileVectors;
    for (int r = 0; r < kRows; ++r) Partial{partials + r * stride, stride}.total() = 0;
    const Range all = covering(ranges, kRows);
    if (all.empty()) return;
    const Range padded = all.in_whole_strips();

    alignas(kCacheLine) float scores[kRows * kScoreStride];
    Lookahead next(reading_order_ + padded.first / kStrip + kStripsAhead);
    for (int t = padded.first; t < padded.end; t += kVectors * kLanes) {
      score<kRows, kVectors>(queries, strips_ + t / kStrip, scores + t, next);
    }
    for (int r = 0; r < kRows; ++r) {
      if (biases[r].table) biases[r].add_to(scores + r * kScoreStride, ranges[r]);
      weigh(scores + r * kScoreStride, ranges[r], padded, {partials + r * stride, stride}, next);
    }
    // Few rows are bound by memory, so they take the values in one pass, a few strips at a time.
    const int stretch = kVectors == kWideTile ? kTileStrips * kStrip : kSpan;
    for (int t = padded.first; t < all.end; t += stretch) {
      const Range tokens{std::max(t, all.first), std::min(t + stretch, all.end)};
      const bool resume = t > padded.first;
      int d = 0;
      for (; d + kVectors * kLanes <= output_width_; d += kVectors * kLanes) {
        mix<kRows, kVectors>(scores, tokens, d, resume, partials, stride, next);
      }
      for (; d < output_width_; d += kStrip) {
        mix<kRows, kStripVectors>(scores, tokens, d, resume, partials, stride, next);
      }
    }
  }

  // The same sums in the same order, for rows enough to pay for widening the span a part at a time.
  void attend_many(int rows, const float* queries, const Range* ranges, const DistanceBias* biases,
                   float* partials, size_t stride) const {
    for (int r = 0; r < rows; ++r) Partial{partials + r * stride, stride}.total() = 0;
    const Range all = covering(ranges, rows);
    if (all.empty()) return;
    static thread_local Scratch scores_scratch, lines_scratch, seen_scratch;
    float* const scores = scores_scratch.get<float>(size_t(rows) * kScoreStride);
    float* const lines =
        lines_scratch.get<float>(std::max(key_dim_, kWidenedTokens) * kWidenedLine);
    Range* const seen = seen_scratch.get<Range>(rows);  // by the tile that starts at each row
    for_tiles<kWideRows>(
        rows, [&](int row, auto count) INLINED { seen[row] = covering(ranges + row, count()); });
    const Range padded = all.in_whole_strips();
    Lookahead next(reading_order_ + padded.first / kStrip + kStripsAhead);

    for (int t = padded.first; t < padded.end; t += kWidenedLine) {
      widen_keys(strips_ + t / kStrip, lines, next);
      for_tiles<kWideRows>(rows, [&](int row, auto count) INLINED {
        const Range part = seen[row].within({t, t + kWidenedLine});
        if (part.empty()) return;
        constexpr int kHalf = std::max(kStripVectors, kWideVectors / 2);
        const auto add = part.end - t <= kHalf * kLanes ? add_lines<count(), kHalf>
                                                        : add_lines<count(), kWideVectors>;
        add(queries + size_t(row) * key_dim_, key_dim_, lines, key_dim_,
            scores + row * kScoreStride + t, kScoreStride, false);
      });
    }
    for (int row = 0, tiles = divide_up(rows, kWideRows); tiles > 0; --tiles) {
      const Range own = seen[row].in_whole_strips();
      for (const int end = row + divide_up(rows - row, tiles); row < end; ++row) {
        if (own.empty()) continue;
        float* const row_scores = scores + row * kScoreStride;
        for (int t = own.first; sizeof(Cached) == 1 && t < own.end; t += kLanes) {
          store(row_scores + t,
                load(row_scores + t) * load(strips_[t / kStrip].scales + t % kStrip));
        }
        if (biases[row].table) biases[row].add_to(row_scores, ranges[row]);
        weigh(row_scores, ranges[row], own, {partials + row * stride, stride}, next);
      }
    }
    for (int t = all.first; t < all.end; t += kWidenedTokens) {
      const Range tokens = all.within({t, t + kWidenedTokens});
      const auto mix_outputs = [&](int d, auto vectors) INLINED {
        widen_values<vectors()>(tokens, d, lines);
        for_tiles<kWideRows>(rows, [&](int row, auto count) INLINED {
          const Range part = seen[row].within(tokens);
          if (part.empty()) return;
          add_lines<count(), vectors()>(scores + row * kScoreStride + part.first, kScoreStride,
                                        lines + (part.first - t) * kWidenedLine,
                                        part.end - part.first, partials + row * stride + d, stride,
                                        seen[row].first < t);
        });
      };
      int d = 0;
      for (; d + kWidenedLine <= output_width_; d += kWidenedLine) {
        mix_outputs(d, std::integral_constant<int, kWideVectors>());
      }
      for (; d < output_width_; d += kStrip)
        mix_outputs(d, std::integral_constant<int, kStripVectors>());
    }
  }

 private:
  struct Strip {
    const Cached* keys;
    const Cached* values;
    const float* scales;
  };

  // A line for each of the keys' dimensions, with a token in each lane.
  INLINE void widen_keys(const Strip* strips, float* lines, Lookahead& next) const {
    for (int s = 0; s < kWidenedLine / kStrip; ++s) {
      const Cached* const keys = strips[s].keys;
      for (int d = 0, key_dim = key_dim_; d < key_dim; ++d) {
        if (d % 2 == 0) next.fetch<2 * kStrip * sizeof(Cached)>();
        UNROLL for (int i = 0; i < kStrip; i += kLanes) {
          store(lines + d * kWidenedLine + s * kStrip + i, load_cached(keys + d * kStrip + i));
        }
      }
    }
  }

  // A line for each token.
  template <int kVectors>
  INLINE void widen_values(Range tokens, int first_output, float* lines) const {
    const size_t row_width = row_width_;
    for (size_t t = tokens.first; t < size_t(tokens.end); ++t, lines += kWidenedLine) {
      const Cached* values = strips_[t / kStrip].values + t % kStrip * row_width + first_output;
      UNROLL for (int i = 0; i < kVectors * kLanes; i += kLanes)
          store(lines + i, load_cached(values + i));
    }
  }

  // A lane is a token.
  template <int kRows, int kVectors>
  INLINE void score(const float* queries, const Strip* strips, float* scores,
                    Lookahead& next) const {
    constexpr int kStrips = kVectors / kStripVectors;
    const Cached* keys[kStrips];
    UNROLL for (int s = 0; s < kStrips; ++s) keys[s] = strips[s].keys;
    Tile<kRows, kVectors> sums(nullptr, 0, false);
    const size_t key_dim = key_dim_;
    for (size_t d = 0; d < key_dim; ++d) {
      next.fetch<kVectors * kLanes * sizeof(Cached)>();
      sums.add_outer_product(queries + d, key_dim, [&](int v) INLINED {
        return load_cached(keys[v / kStripVectors] + d * kStrip + v % kStripVectors * kLanes);
      });
    }
    if constexpr (sizeof(Cached) == 1) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const F32 scales = load(strips[v / kStripVectors].scales + v % kStripVectors * kLanes);
        UNROLL for (int r = 0; r < kRows; ++r) sums.of[r][v] *= scales;
      }
    }
    sums.save(scores, kScoreStride);
  }

  // Scores to weights. Whatever lies outside `seen` (a stale NaN, even) gets exactly zero, which
  // changes no sum, so a row's result does not depend on the other rows of its tile.
  INLINE void weigh(float* scores, Range seen, Range padded, Partial result,
                    Lookahead& next) const {
    if (seen.empty()) {
      std::fill(scores + padded.first, scores + padded.end, 0.0f);
      return;
    }
    static_assert(kSweep <= kWideTile * kLanes, "a row of scores has room for the overhang");
    const int end = padded.first + round_up(padded.end - padded.first, kSweep);
    const auto mask = [&](int t) INLINED {
      const I32 token = lane_numbers() + t;
      store(scores + t,
            (token >= seen.first) & (token < seen.end) ? load(scores + t) : splat(-kInfinity));
    };
    for (int t = padded.first; t < seen.first; t += kLanes) mask(t);
    for (int t = seen.end / kLanes * kLanes; t < end; t += kLanes) mask(t);

    const float peak = largest(scores + padded.first, end - padded.first);
    F32 totals = {};
    for (int t = padded.first; t < end; t += kSweep) {
      F32 weights[kSweepVectors];
      UNROLL for (int v = 0; v < kSweepVectors; ++v) {
        next.fetch<kVectorBytes>();
        weights[v] = load(scores + t + v * kLanes) - peak;
      }
      exp_of_negatives(weights);
      UNROLL for (int v = 0; v < kSweepVectors; ++v) {
        const int at = t + v * kLanes;
        totals += weights[v];
        if constexpr (sizeof(Cached) == 1) {
          weights[v] *= load(strips_[at / kStrip].scales + kStrip + at % kStrip);
        }
        store(scores + at, weights[v]);
      }
    }
    result.peak() = peak;
    result.total() = sum_of_lanes(totals);
  }

  // A lane is an output.
  template <int kRows, int kVectors>
  __attribute__((noinline)) void mix(const float* weights, Range tokens, int first_output,
                                     bool resume, float* partials, size_t stride,
                                     Lookahead& shared) const {
    Lookahead next = shared;
    Tile<kRows, kVectors> sums(partials + first_output, stride, resume);
    const size_t row_width = row_width_;
    for (size_t t = tokens.first; t < size_t(tokens.end);) {
      const Cached* values = strips_[t / kStrip].values;
      const size_t strip_end = std::min<size_t>(tokens.end, (t / kStrip + 1) * kStrip);
      size_t at = t % kStrip * row_width + first_output;
      do {
        next.fetch<kVectors * kLanes * sizeof(Cached)>();
        sums.add_outer_product(weights + t, kScoreStride, [&](int v) INLINED {
          return load_cached(values + at + v * kLanes);
        });
        at += row_width;
      } while (++t < strip_end);
    }
    sums.save(partials + first_output, stride);
    shared = next;
  }

  const int key_dim_;
  const int row_width_;
  const int output_width_;
  Strip strips_[kSpanStrips + kWideTile];
  Lookahead::Piece reading_order_[2 * kSpanStrips + kNextSpanStrips + kStripsAhead + 1];
};

}  // namespace selfright::SELFRIGHT_ISA
