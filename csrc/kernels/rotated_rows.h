// Activations as the rotated formats read them: [run][row], each a header and the run's levels.
// Rows are then a constant apart, so a tile needs no register for their addresses.
#pragma once

#include <bit>

#include "kernels/rotated_weights.h"
#include "simd/math.h"

namespace selfright::SELFRIGHT_ISA {

// An entry for each block of the run.
struct alignas(kCacheLine) RunHeader {
  float scales[kRun / kRotation];
  // Weights are stored unsigned. Starting a sum from this takes their zero point off for free.
  uint32_t starts[kRun / kRotation];
  uint32_t winograd_starts[kRun / kRotation];  // less the products of its neighbouring words
};

// An odd number of cache lines, which keeps a tile's rows in different cache sets.
constexpr size_t run_bytes(int weight_bits) {
  return sizeof(RunHeader) + run_inputs(weight_bits) * divide_up(weight_bits, 8);
}

#ifdef SELFRIGHT_PAIRED_BYTES
constexpr bool kPairedBytes = true;
#else
constexpr bool kPairedBytes = false;
#endif

// Levels whose magnitudes total 2^20 cannot overflow a 32-bit sum with 12-bit weights. That leaves
// about 14 bits to an activation, and more to an outlier. The margin is for rounding.
constexpr float kMostTotal = (1 << 20) - 2 * kRun;

inline void rotate_row(const float* x, int inputs, float* rotated) {
  int k = 0;
  const auto in_steps_of = [&]<int kCount>(std::integral_constant<int, kCount>) INLINED {
    for (; k + kCount * kRotation <= inputs; k += kCount * kRotation) {
      constexpr int kVectors = kCount * kRotationVectors;
      F32 values[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) values[v] = load(x + k + v * kLanes);
      rotate<kCount>(values);
      UNROLL for (int v = 0; v < kVectors; ++v) store(rotated + k + v * kLanes, values[v]);
    }
  };
  in_steps_of(std::integral_constant<int, divide_up(kStagedVectors, kRotationVectors)>());
  if constexpr (kStagedVectors > kRotationVectors) in_steps_of(std::integral_constant<int, 1>());
}

// The magnitude that a block's top level must stand for.
template <class Weights>
INLINE float bound_of(const float* rotated, int inputs) {
  F32 bounds[kSweepVectors] = {}, totals[kSweepVectors] = {};
  for (int k = 0; k < inputs; k += kSweep) {
    UNROLL for (int v = 0; v < kSweepVectors; ++v) {
      const F32 value = load(rotated + k + v * kLanes);
      bounds[v] = max_abs(bounds[v], value);
      if constexpr (Weights::kBits == 12) {
        totals[v] = fma(abs(value), splat(Weights::kTop / kMostTotal), totals[v]);
      }
      // As in quantize_row. Products with nibbles are small enough without it.
      if constexpr (kPairedBytes && Weights::kBits == 8) {
        bounds[v] = max_abs(bounds[v], value + swap_lanes<1>(value));
      }
    }
  }
  // As integers, magnitudes keep their order and a NaN is the largest.
  I32 bound = max(max(I32(bounds[0]), I32(bounds[1])), max(I32(bounds[2]), I32(bounds[3])));
  if constexpr (Weights::kBits == 12) {
    const F32 total = (totals[0] + totals[1]) + (totals[2] + totals[3]);
    bound = I32(max_abs(F32(bound), splat(sum_of_lanes(total))));
  }
  return std::bit_cast<float>(max_of_lanes(bound));
}

// Writes the levels and the header's entries of the block that starts at input `k` of a run.
template <class Weights>
INLINE void round_block(const float* rotated, int inputs, float inverse, std::byte* run, int k) {
  using Level = typename Weights::Level;
  constexpr int kWordLevels = 4 / sizeof(Level);
  std::byte* const levels = run + sizeof(RunHeader) + k * sizeof(Level);
  U32 sums = {}, products = {};
  for (int first = 0; first < inputs; first += kRotation) {
    UNROLL for (int v = 0; v < kRotationVectors; ++v) {
      const int i = first + v * kLanes;
      const I32 rounded = round_to_int(load(rotated + i) * inverse);
      if constexpr (sizeof(Level) == 1) {
        store_bytes(levels + i, rounded);
      } else {
        using Narrow = int16_t __attribute__((vector_size(kVectorBytes / 2)));
        store(levels + 2 * i, __builtin_convertvector(rounded, Narrow));
      }
      sums += U32(rounded);
      if constexpr (kByWinograd<Weights>) {
        products += U32(rounded) * U32(swap_lanes<kWordLevels>(rounded));
      }
    }
  }
  const U32 in_first_word = U32((lane_numbers() & kWordLevels) == 0);
  const U32 starts = sums * -(Weights::kZero + (Weights::kLift & in_first_word));
  uint32_t start = sum_of_lanes(starts);
  if constexpr (kPairedBytes && Weights::kBits == 4) {
    // One start for each 16-bit half of a lane. They may wrap: the final sums are in range.
    const uint32_t upper = sum_of_lanes(starts & U32((lane_numbers() & 2) != 0));
    start = ((start - upper) & 0xFFFF) + (upper << 16);
  }
  std::byte* const entries = run + k / Weights::kBlock * 4;
  store(entries + offsetof(RunHeader, starts), start);
  if constexpr (kByWinograd<Weights>) {
    const uint32_t own_products = sum_of_lanes(products & in_first_word);
    store(entries + offsetof(RunHeader, winograd_starts), start - own_products);
  }
}

template <class Weights>
void quantize_runs(const float* x, int depth, std::byte* out, size_t run_stride) {
  // Several blocks take each stage in turn, so that none waits for its own scale.
  constexpr int kBlock = Weights::kBlock, kInputs = run_inputs(Weights::kBits), kStretch = 4 * kRun;
  alignas(kCacheLine) float rotated[kStretch];
  float inverses[kStretch / kBlock];
  const auto run_of = [&](int k) INLINED { return out + k / kInputs * run_stride; };
  for (int first = 0; first < depth; first += kStretch) {
    const int inputs = std::min(kStretch, depth - first);
    rotate_row(x + first, inputs, rotated);
    for (int i = 0; i < inputs; i += kBlock) {
      const float bound = bound_of<Weights>(rotated + i, std::min(kBlock, inputs - i));
      inverses[i / kBlock] = bound > 1e-30f ? Weights::kTop / bound : 0;
      store(run_of(first + i) + offsetof(RunHeader, scales) + i % kInputs / kBlock * 4,
            bound / Weights::kTop);
    }
    for (int i = 0; i < inputs; i += kBlock) {
      round_block<Weights>(rotated + i, std::min(kBlock, inputs - i), inverses[i / kBlock],
                           run_of(first + i), i % kInputs);
    }
  }
}

}  // namespace selfright::SELFRIGHT_ISA
