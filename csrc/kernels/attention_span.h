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

  int first;
  int end;
};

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
  // `context` covers every row that will attend. `layer` is a copy, so it stays in registers.
  Span(const PagedLayer layer, const int32_t* pages, int head, int span, Range context)
      : key_dim_(layer.key_dim),
        row_width_(layer.row_width()),
        output_width_(round_up(layer.value_dim, kStrip)) {
    const Range used = context.within_span(span);
    const int first = used.first / kStrip;
    const int end = divide_up(used.end, kStrip);
    static thread_local Scratch scratch;
    Cached* transposed = scratch.get<Cached>(layer.latent ? size_t(kSpan) * key_dim_ : 0);
    for (int s = first; s < end; ++s) {
      const int position = span * kSpan + s * kStrip;
      const StripPlace strip = layer.strip(pages, head, position);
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
    for (int s = 0; s < kNextSpanStrips; ++s) {
      const int position = (span + 1) * kSpan + s * kStrip;
      if (position < context.end) *piece++ = {layer.strip(pages, head, position).keys, key_bytes};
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
    Range all{kSpan, 0};
    for (int r = 0; r < kRows; ++r) {
      Partial{partials + r * stride, stride}.total() = 0;
      if (ranges[r].empty()) continue;
      all = {std::min(all.first, ranges[r].first), std::max(all.end, ranges[r].end)};
    }
    if (all.empty()) return;
    const Range padded{all.first / kStrip * kStrip, round_up(all.end, kStrip)};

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

 private:
  struct Strip {
    const Cached* keys;
    const Cached* values;
    const float* scales;
  };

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
      exp_each(weights);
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
