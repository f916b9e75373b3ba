// Attention of a few query rows over one span of the context.
//
// Spans are fixed by absolute position. Each yields its own maximum, sum and output for a row, and
// these merge in position order, so it makes no difference who computes which span, or when.
#pragma once

#include "kernels/cache_write.h"

namespace selfright::SELFRIGHT_ISA {

constexpr int kSpan = 256;
constexpr int kSpanStrips = kSpan / kStrip;
constexpr int kStripVectors = kStrip / kLanes;
constexpr int kWideTile = 4;  // vectors, for few rows: more sums in flight hide the FMA's latency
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
  // `context` covers every row that will attend.
  Span(const PagedLayer& layer, const int32_t* pages, int head, int span, Range context)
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
      const std::byte* strip = layer.strip(pages, head, position);
      Strip& entry = strips_[s];
      entry.keys = reinterpret_cast<const Cached*>(strip);
      entry.values = reinterpret_cast<const Cached*>(strip + layer.values_offset());
      entry.scales = reinterpret_cast<const float*>(strip + layer.scales_offset());
      const bool more = position + kSpan < context.end;
      entry.next_keys = reinterpret_cast<const Cached*>(
          more ? layer.strip(pages, head, position + kSpan) : strip);
      if (layer.latent) {
        Cached* keys = transposed + size_t(s) * kStrip * key_dim_;
        for (int d = 0; d < key_dim_; ++d) {
          for (int t = 0; t < kStrip; ++t) keys[d * kStrip + t] = entry.values[t * row_width_ + d];
        }
        entry.keys = keys;
      }
    }
    // A wide tile may overhang; what it scores there is never read.
    std::fill(strips_ + end, std::end(strips_), strips_[end - 1]);
  }

  // Query r sees ranges[r], counted from the span's start, and writes partials + r * stride.
  template <int kRows>
  __attribute__((noinline)) void attend(const float* queries, const Range* ranges, float* partials,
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
    for (int t = padded.first; t < padded.end; t += kVectors * kLanes) {
      score<kRows, kVectors>(queries, strips_ + t / kStrip, scores + t);
    }
    for (int r = 0; r < kRows; ++r) {
      weigh(scores + r * kScoreStride, ranges[r], padded, {partials + r * stride, stride});
    }
    int d = 0;
    for (; d + kVectors * kLanes <= output_width_; d += kVectors * kLanes) {
      mix<kRows, kVectors>(scores, all, d, partials, stride);
    }
    for (; d < output_width_; d += kStrip)
      mix<kRows, kStripVectors>(scores, all, d, partials, stride);
  }

 private:
  struct Strip {
    const Cached* keys;
    const Cached* values;
    const float* scales;
    const Cached* next_keys;  // a span further on, to prefetch
  };

  // A lane is a token. Meanwhile the values are fetched.
  template <int kRows, int kVectors>
  INLINE void score(const float* queries, const Strip* strips, float* scores) const {
    F32 sum[kRows][kVectors] = {};
    const size_t key_dim = key_dim_;
    _Pragma("GCC unroll 2") for (size_t d = 0; d < key_dim; ++d) {
      add_outer_product(sum, queries + d, key_dim, [&](int v) INLINED {
        const Strip& strip = strips[v / kStripVectors];
        if (v % kStripVectors == 0) __builtin_prefetch(strip.values + d * kStrip);
        return load_cached(strip.keys + d * kStrip + v % kStripVectors * kLanes);
      });
    }
    UNROLL for (int v = 0; v < kVectors; ++v) {
      UNROLL for (int r = 0; r < kRows; ++r) {
        if constexpr (sizeof(Cached) == 1) {
          sum[r][v] *= load(strips[v / kStripVectors].scales + v % kStripVectors * kLanes);
        }
        store(scores + r * kScoreStride + v * kLanes, sum[r][v]);
      }
    }
  }

  // sum[r][v] += scalars[r * stride] * vector(v), holding the shorter side in registers.
  template <int kRows, int kVectors, class Load>
  static INLINE void add_outer_product(F32 (&sum)[kRows][kVectors], const float* scalars,
                                       size_t stride, Load vector) {
    constexpr bool kFewRows = kRows < kVectors;
    constexpr int kShorter = std::min(kRows, kVectors);
    constexpr int kLonger = std::max(kRows, kVectors);
    const auto scalar = [&](int r) INLINED { return splat(scalars[r * stride]); };
    F32 held[kShorter];
    UNROLL for (int i = 0; i < kShorter; ++i) held[i] = kFewRows ? scalar(i) : vector(i);
    UNROLL for (int j = 0; j < kLonger; ++j) {
      const F32 passing = kFewRows ? vector(j) : scalar(j);
      UNROLL for (int i = 0; i < kShorter; ++i) {
        F32& target = kFewRows ? sum[i][j] : sum[j][i];
        target = fma(held[i], passing, target);
        pin(target);
      }
    }
  }

  // Scores to weights. Whatever lies outside `seen` (a stale NaN, even) gets exactly zero, which
  // changes no sum, so a row's result does not depend on the other rows of its tile.
  void weigh(float* scores, Range seen, Range padded, Partial result) const {
    if (seen.empty()) {
      std::fill(scores + padded.first, scores + padded.end, 0.0f);
      return;
    }
    F32 peaks = splat(-kInfinity);
    for (int t = padded.first; t < padded.end; t += kLanes) {
      F32 score = load(scores + t);
      if (t < seen.first || t + kLanes > seen.end) {
        const I32 token = lane_numbers() + t;
        score = (token >= seen.first) & (token < seen.end) ? score : splat(-kInfinity);
        store(scores + t, score);
      }
      peaks = max(score, peaks);
    }
    const float peak = max_of_lanes(peaks);
    F32 totals = {};
    for (int t = padded.first; t < padded.end; t += kLanes) {
      F32 weight = exp(load(scores + t) - peak);
      totals += weight;
      if constexpr (sizeof(Cached) == 1) {
        weight *= load(strips_[t / kStrip].scales + kStrip + t % kStrip);
      }
      store(scores + t, weight);
    }
    result.peak() = peak;
    result.total() = sum_of_lanes(totals);
  }

  // A lane is an output. Meanwhile the next span's keys are fetched.
  template <int kRows, int kVectors>
  INLINE void mix(const float* weights, Range tokens, int first_output, float* partials,
                  size_t stride) const {
    F32 sum[kRows][kVectors] = {};
    const size_t row_width = row_width_;
    for (int t = tokens.first; t < tokens.end;) {
      const Strip& strip = strips_[t / kStrip];
      const int strip_end = std::min(tokens.end, (t / kStrip + 1) * kStrip);
      for (size_t at = t % kStrip * row_width + first_output; t < strip_end; ++t, at += row_width) {
        UNROLL for (int i = 0; i < kVectors * kLanes; i += kCacheLine / sizeof(Cached)) {
          __builtin_prefetch(strip.next_keys + at + i);
        }
        add_outer_product(sum, weights + t, kScoreStride, [&](int v) INLINED {
          return load_cached(strip.values + at + v * kLanes);
        });
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        store(partials + r * stride + first_output + v * kLanes, sum[r][v]);
      }
    }
  }

  const int key_dim_;
  const int row_width_;
  const int output_width_;
  Strip strips_[kSpanStrips + kWideTile];
};

}  // namespace selfright::SELFRIGHT_ISA
