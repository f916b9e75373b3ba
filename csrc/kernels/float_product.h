// Rows of floats times one panel. Every route adds the same products in the same order.
#pragma once

#include "kernels/decoders.h"
#include "kernels/prefetch.h"

namespace selfright::SELFRIGHT_ISA {

struct FloatInputs : MultiplyAdd {
  static constexpr int kWords = 4;
};

#ifdef SELFRIGHT_BFLOAT16_DOTS
struct PairedInputs {
  static constexpr int kWords = 2;
  static INLINE F32 apply(F32 a, F32 b, F32 sum) { return dot_bfloat16(sum, U32(a), U32(b)); }
};
#endif

// Some rows, over some consecutive steps of a panel.
struct Run {
  Run from_row(int row) const {
    return {x + row * stride, stride, steps, resume, sums + row * kPanel};
  }

  const float* x;
  size_t stride;
  int steps;
  bool resume;  // earlier steps have left their sums
  float* sums;  // [rows][32]
};

// A tile as wide as the panel leaves registers enough to hold a whole step's weights.
constexpr bool kHoldsStep = kTileVectors == kPanelVectors;

// This many rows leave registers enough to decode the weights as they stream past.
constexpr int kStreamedRows =
    kHoldsStep ? kTileRows : std::clamp(kAccumulators * 3 / 4 / kPanelVectors, 1, 4);

// Prefetches in each step of a pass over the whole panel. There are at least two passes.
constexpr int kStepFetches = 2;

// With kKeep, it also writes the weights to `widened` for more rows, and shares their prefetcher.
template <class Arithmetic, int kRows, bool kKeep, class Decoder>
__attribute__((noinline)) void stream_panel(Decoder& shared, Run run, float* widened,
                                            Prefetcher next) {
  Decoder decoder = shared;  // a local copy stays in registers across the stores
  Tile<kRows, kPanelVectors> sums(run.sums, kPanel, run.resume);
  for (int step = 0; step < run.steps; ++step, run.x += Arithmetic::kWords) {
    if constexpr (kKeep) {
      next.fetch<kStepFetches>();
    } else {
      Prefetcher(decoder.at + kStreamAhead, kCacheLine, 1)
          .fetch<Decoder::kStepBytes / kCacheLine, true>();
    }
    F32 held[Arithmetic::kWords][kPanelVectors];
    decoder.step([&](int word, int v, F32 weights) INLINED {
      if constexpr (kKeep) store(widened + word * kPanel + v * kLanes, weights);
      if constexpr (kHoldsStep) {
        held[word][v] = weights;
      } else {
        UNROLL for (int r = 0; r < kRows; ++r) {
          const F32 x = splat(run.x[r * run.stride + word]);
          sums.of[r][v] = pinned(Arithmetic::apply(weights, x, sums.of[r][v]));
        }
      }
    });
    if constexpr (kHoldsStep) {
      UNROLL for (int word = 0; word < Arithmetic::kWords; ++word) {
        sums.template add_outer_product<Arithmetic>(pinned_address(run.x + word), run.stride,
                                                    [&](int v) INLINED { return held[word][v]; });
      }
    }
    if constexpr (kKeep) widened += Arithmetic::kWords * kPanel;
  }
  sums.save(run.sums, kPanel);
  shared = decoder;
}

template <class Arithmetic, int kRows, int kVectors>
__attribute__((noinline)) void float_tile(const float* weights, Run run, Prefetcher& shared) {
  Prefetcher next = shared;
  Tile<kRows, kVectors> sums(run.sums, kPanel, run.resume);
  for (int step = 0; step < run.steps; ++step) {
    next.fetch<kStepFetches * kVectors / kPanelVectors>();
    UNROLL for (int word = 0; word < Arithmetic::kWords; ++word, ++run.x, weights += kPanel) {
      sums.template add_outer_product<Arithmetic>(
          run.x, run.stride, [&](int v) INLINED { return load(weights + v * kLanes); });
    }
  }
  sums.save(run.sums, kPanel);
  shared = next;
}

template <class Arithmetic>
void multiply_widened(const float* weights, Run run, int rows, Prefetcher next) {
  for_tiles<kTileRows>(rows, [&](int row, auto count) INLINED {
    // A tile of few rows takes the whole panel, to keep enough sums in flight.
    constexpr int kVectors = count() <= kStreamedRows ? kPanelVectors : kTileVectors;
    for (int column = 0; column < kPanel; column += kVectors * kLanes) {
      Run tile = run.from_row(row);
      tile.sums += column;
      float_tile<Arithmetic, count(), kVectors>(weights + column, tile, next);
    }
  });
}

// Steps widened at a time. A few rows want them in the first-level cache; many rows want long runs.
constexpr int kShortRun = kHoldsStep ? 120 : 20;
constexpr int kLongRun = 256;
constexpr int kShortRunRows = 48;

inline float* widened_scratch() {
  static thread_local Scratch scratch;
  return scratch.get<float>(kLongRun * 4 * kPanel);
}

template <class Arithmetic, class Decoder>
void float_product(Decoder decoder, Run all, int rows) {
  // Integer weights come this way only for exact arithmetic, which need not be quick.
  constexpr int kStreamed = std::is_same_v<Decoder, IntegerDecoder> ? 0 : kStreamedRows;
  if constexpr (kStreamed > 0) {
    if (rows <= kStreamed) {
      return with_constant<kStreamed>(rows, [&](auto count) {
        stream_panel<Arithmetic, count(), false>(decoder, all, nullptr, {nullptr, 0, 1});
      });
    }
  }
  float* weights = widened_scratch();
  const int longest = rows <= kShortRunRows ? kShortRun : kLongRun;
  const int length = divide_up(all.steps, divide_up(all.steps, longest));
  const size_t fetches = kStepFetches * (1 + size_t(divide_up(rows - kStreamed, kTileRows)));
  for (int step = 0; step < all.steps; step += length) {
    const Run run{all.x + step * Arithmetic::kWords, all.stride, std::min(length, all.steps - step),
                  step > 0, all.sums};
    const size_t bytes = size_t(run.steps) * Decoder::kStepBytes;
    Prefetcher next(decoder.at + bytes, bytes + bytes / 16, fetches * run.steps);
    if constexpr (kStreamed > 0) {
      stream_panel<Arithmetic, kStreamed, true>(decoder, run, weights, next);
      next.at += next.stride * kStepFetches * run.steps;
    } else {
      widen(decoder, run.steps, weights);
    }
    multiply_widened<Arithmetic>(weights, run.from_row(kStreamed), rows - kStreamed, next);
  }
}

}  // namespace selfright::SELFRIGHT_ISA
