// Rows of floats times one panel. Both routes add the same products in the same order.
#pragma once

#include "kernels/decoders.h"

namespace selfright::SELFRIGHT_ISA {

struct MultiplyAdd {
  static constexpr int kWords = 4;
  static INLINE F32 apply(F32 sum, F32 weights, const float* x) {
    return fma(weights, splat(*x), sum);
  }
};

#ifdef SELFRIGHT_BFLOAT16_DOTS
struct PairDot {
  static constexpr int kWords = 2;
  static INLINE F32 apply(F32 sum, F32 weights, const float* x) {
    return dot_bfloat16(sum, U32(weights), U32(repeat_word(x)));
  }
};
#endif

// So few rows are bound by memory: weights are decoded in registers as they stream past.
constexpr int kStreamedRows = std::clamp(kAccumulators * 3 / 4 / kPanelVectors, 1, 4);

template <class Arithmetic, int kRows, class Decoder>
void stream_panel(Decoder decoder, int steps, const float* x, size_t stride, float* sums) {
  F32 sum[kRows][kPanelVectors] = {};
  for (int step = 0; step < steps; ++step, x += Arithmetic::kWords) {
    Prefetcher(decoder.at + kStreamAhead, kCacheLine, 1).fetch<Decoder::kStepBytes / kCacheLine>();
    decoder.step([&](int word, int v, F32 weights) INLINED {
      UNROLL for (int r = 0; r < kRows; ++r) {
        sum[r][v] = Arithmetic::apply(sum[r][v], weights, x + r * stride + word);
      }
    });
  }
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kPanelVectors; ++v) store(sums + r * kPanel + v * kLanes, sum[r][v]);
  }
}

constexpr int kTilePasses = kPanelVectors / kTileVectors;
constexpr int kTileFetches = 4 / kTilePasses;

template <class Arithmetic, int kRows>
__attribute__((noinline)) void float_tile(const float* weights, int steps, const float* x,
                                          size_t stride, bool resume, float* sums,
                                          Prefetcher& shared) {
  Prefetcher next = shared;
  F32 sum[kRows][kTileVectors];
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      sum[r][v] = resume ? load(sums + r * kPanel + v * kLanes) : F32{};
    }
  }
  for (int step = 0; step < steps; ++step) {
    next.fetch<kTileFetches>();
    UNROLL for (int word = 0; word < Arithmetic::kWords; ++word, ++x, weights += kPanel) {
      F32 w[kTileVectors];
      UNROLL for (int v = 0; v < kTileVectors; ++v) w[v] = load(weights + v * kLanes);
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int v = 0; v < kTileVectors; ++v) {
          sum[r][v] = Arithmetic::apply(sum[r][v], w[v], x + r * stride);
          pin(sum[r][v]);
        }
      }
    }
  }
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kTileVectors; ++v) store(sums + r * kPanel + v * kLanes, sum[r][v]);
  }
  shared = next;
}

// Steps widened at a time. A few rows want them in the first-level cache; many rows want long runs.
constexpr int kShortRun = 32;
constexpr int kLongRun = 256;
constexpr int kShortRunRows = 48;

inline float* widened_scratch() {
  static thread_local Scratch scratch;
  return scratch.get<float>(kLongRun * 4 * kPanel);
}

template <class Arithmetic>
void multiply_run(const float* weights, int steps, const float* x, size_t stride, int rows,
                  bool resume, float* sums, Prefetcher next) {
  for_tiles<kTileRows>(rows, [&](int row, auto count) INLINED {
    for (int column = 0; column < kPanel; column += kTileVectors * kLanes) {
      float_tile<Arithmetic, count()>(weights + column, steps, x + row * stride, stride, resume,
                                      sums + row * kPanel + column, next);
    }
  });
}

// Writes [rows][32] sums.
template <class Arithmetic, class Decoder>
void float_product(Decoder decoder, int steps, const float* x, size_t stride, int rows,
                   float* sums) {
  if constexpr (!std::is_same_v<Decoder, IntegerDecoder>) {
    if (rows <= kStreamedRows) {
      return with_constant<kStreamedRows>(rows, [&](auto count) {
        stream_panel<Arithmetic, count()>(decoder, steps, x, stride, sums);
      });
    }
  }
  float* weights = widened_scratch();
  const int run = divide_up(steps, divide_up(steps, rows <= kShortRunRows ? kShortRun : kLongRun));
  const size_t fetches = size_t(divide_up(rows, kTileRows)) * kTilePasses * kTileFetches;
  for (int step = 0; step < steps; step += run) {
    const int count = std::min(run, steps - step);
    widen(decoder, count, weights);
    const Prefetcher next(decoder.at, size_t(run + 1) * Decoder::kStepBytes, fetches * count);
    multiply_run<Arithmetic>(weights, count, x + step * Arithmetic::kWords, stride, rows, step > 0,
                             sums, next);
  }
}

}  // namespace selfright::SELFRIGHT_ISA
