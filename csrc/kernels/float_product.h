// Rows of floats times panels. Every route adds the same products in the same order.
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

// With kKeep, it also writes the weights to `widened`, for more rows.
template <class Arithmetic, bool kKeep, class Decoder, int kRows>
INLINE void stream_step(Decoder& decoder, const Run& run, Tile<kRows, kPanelVectors>& sums,
                        float* widened) {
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
}

// The first rows of many, which leave the weights in `widened` for the rest.
template <class Arithmetic, int kRows, class Decoder>
__attribute__((noinline)) void stream_and_widen(Decoder& shared, Run run, float* widened,
                                                Prefetcher next) {
  Decoder decoder = shared;  // a local copy stays in registers across the stores
  Tile<kRows, kPanelVectors> sums(run.sums, kPanel, run.resume);
  for (int step = 0; step < run.steps; ++step, run.x += Arithmetic::kWords) {
    next.fetch<kStepFetches>();
    stream_step<Arithmetic, true>(decoder, run, sums, widened);
    widened += Arithmetic::kWords * kPanel;
  }
  sums.save(run.sums, kPanel);
  shared = decoder;
}

// Reads whole panels side by side, and writes [panels][kRows][32] sums.
template <class Arithmetic, int kRows, class DecoderOf, int... kIndex>
__attribute__((noinline)) void stream_panels(DecoderOf decoder_of, Run run,
                                             std::integer_sequence<int, kIndex...>) {
  using Decoder = decltype(decoder_of(0));
  constexpr int kPanels = sizeof...(kIndex);
  Decoder decoders[] = {decoder_of(kIndex)...};
  Tile<kRows, kPanelVectors> sums[] = {{(void(kIndex), nullptr), 0, false}...};
  for (int step = 0; step < run.steps; ++step, run.x += Arithmetic::kWords) {
    UNROLL for (int p = 0; p < kPanels; ++p) {
      fetch_ahead<kPanels, Decoder::kStepBytes>(p, [&](int i) INLINED { return decoders[i].at; });
      stream_step<Arithmetic, false>(decoders[p], run, sums[p], nullptr);
    }
  }
  UNROLL for (int p = 0; p < kPanels; ++p) sums[p].save(run.sums + p * kRows * kPanel, kPanel);
}

template <class Arithmetic, int kRows, int kVectors, int kFetches>
__attribute__((noinline)) void float_tile(const float* weights, Run run, Prefetcher& shared) {
  Prefetcher next = shared;
  Tile<kRows, kVectors> sums(run.sums, kPanel, run.resume);
  for (int step = 0; step < run.steps; ++step) {
    next.fetch<kFetches * kVectors / kPanelVectors>();
    UNROLL for (int word = 0; word < Arithmetic::kWords; ++word, ++run.x, weights += kPanel) {
      sums.template add_outer_product<Arithmetic>(
          run.x, run.stride, [&](int v) INLINED { return load(weights + v * kLanes); });
    }
  }
  sums.save(run.sums, kPanel);
  shared = next;
}

template <class Arithmetic, int kFetches = kStepFetches>
void multiply_widened(const float* weights, Run run, int rows, Prefetcher next) {
  for_tiles<kTileRows>(rows, [&](int row, auto count) INLINED {
    // A tile of few rows takes the whole panel, to keep enough sums in flight.
    constexpr int kVectors = count() <= kStreamedRows ? kPanelVectors : kTileVectors;
    for (int column = 0; column < kPanel; column += kVectors * kLanes) {
      Run tile = run.from_row(row);
      tile.sums += column;
      float_tile<Arithmetic, count(), kVectors, kFetches>(weights + column, tile, next);
    }
  });
}

// Steps widened at a time. A few rows want them in the first-level cache; many rows want long runs.
constexpr int kShortRun = kHoldsStep ? 120 : 30;
constexpr int kLongRun = 256;
constexpr int kShortRunRows = 48;

inline float* widened_scratch() {
  static thread_local Scratch scratch;
  return scratch.get<float>(kLongRun * 4 * kPanel);
}

// float32 weights need no widening, so all tiles read them where they lie.
inline void multiply_in_place(const std::byte* weights, Run all, int rows) {
  constexpr int kStepBytes = PlainDecoder<float>::kStepBytes;
  const int longest = rows <= kShortRunRows ? 32 : kLongRun;  // 16 KB, and as much on its way
  const int length = divide_up(all.steps, divide_up(all.steps, longest));
  for (int step = 0; step < all.steps; step += length, weights += length * kStepBytes) {
    const Run run{all.x + step * FloatInputs::kWords, all.stride,
                  std::min(length, all.steps - step), step > 0, all.sums};
    const size_t bytes = size_t(run.steps) * kStepBytes;
    const auto with = [&](auto fetches) INLINED {
      const Prefetcher next(weights + bytes, bytes,
                            fetches() * run.steps * divide_up(rows, kTileRows));
      multiply_widened<FloatInputs, fetches()>(reinterpret_cast<const float*>(weights), run, rows,
                                               next);
    };
    if (rows > 3 * kTileRows) {  // four passes, which fetch all of a step's eight lines
      with(std::integral_constant<int, kStepFetches>());
    } else {
      with(std::integral_constant<int, 2 * kStepFetches>());
    }
  }
}

// Several panels need at most kSideBySideRows rows, and a float format.
template <class Arithmetic, class DecoderOf>
void float_product(DecoderOf decoder_of, int panels, Run all, int rows) {
  using Decoder = decltype(decoder_of(0));
  // Integer weights come this way only for exact arithmetic, which need not be quick.
  constexpr bool kInteger =
      std::is_same_v<Decoder, IntegerDecoder> || std::is_same_v<Decoder, CodedDecoder>;
  constexpr int kStreamed = kInteger ? 0 : kStreamedRows;
  if constexpr (kStreamed > 0) {
    if (rows <= kStreamed) {
      return with_constant<kStreamed>(rows, [&](auto count) {
        with_constant<kStreams>(panels, [&](auto streams) {
          stream_panels<Arithmetic, count()>(decoder_of, all,
                                             std::make_integer_sequence<int, streams()>());
        });
      });
    }
  }
  Decoder decoder = decoder_of(0);
  if constexpr (std::is_same_v<Decoder, PlainDecoder<float>>) {
    return multiply_in_place(decoder.at, all, rows);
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
      stream_and_widen<Arithmetic, kStreamed>(decoder, run, weights, next);
      next.at += next.stride * kStepFetches * run.steps;
    } else {
      widen(decoder, run.steps, weights);
    }
    multiply_widened<Arithmetic>(weights, run.from_row(kStreamed), rows - kStreamed, next);
  }
}

}  // namespace selfright::SELFRIGHT_ISA
