// The orthogonal mix that the rotated formats apply to each 64 inputs, of weights and activations
// alike. Products are unchanged, but an outlier is spread over the block, so one scale suits all.
#pragma once

#include "kernels/tiles.h"

namespace selfright::SELFRIGHT_ISA {

constexpr int kRotationVectors = kRotation / kLanes;

// Fixed random signs, so that a block with a common mean does not pile up in one place.
// They carry the Hadamard transform's factor of 1 / sqrt(64).
struct RotationSigns {
  constexpr RotationSigns() {
    for (int i = 0; i < kRotation; ++i) of[i] = 0x9E3779B97F4A7C15 >> i & 1 ? -0.125f : 0.125f;
  }
  float of[kRotation] = {};
};
inline constexpr RotationSigns kRotationSigns;

// A Hadamard transform across kCount vectors, in each lane.
template <int kCount>
INLINE void mix_vectors(F32* x) {
  UNROLL for (int distance = 1; distance < kCount; distance *= 2) {
    UNROLL for (int pair = 0; pair < kCount / 2; ++pair) {
      const int i = pair + (pair & -distance);
      const F32 difference = x[i] - x[i + distance];
      x[i] += x[i + distance];
      x[i + distance] = difference;
    }
  }
}

// A Hadamard transform across the lanes of each of kCount vectors.
template <int kCount, int kDistance = 1>
INLINE void mix_lanes(F32* x) {
  const F32 signs = (lane_numbers() & kDistance) != 0 ? splat(-1) : splat(1);
  UNROLL for (int v = 0; v < kCount; ++v) {
    x[v] = pinned(fma(x[v], signs, swap_lanes<kDistance>(x[v])));
  }
  if constexpr (2 * kDistance < kLanes) mix_lanes<kCount, 2 * kDistance>(x);
}

INLINE void apply_signs(F32* x) {
  UNROLL for (int v = 0; v < kRotationVectors; ++v) x[v] *= load(kRotationSigns.of + v * kLanes);
}

// `x` is kCount times 64 consecutive inputs.
template <int kCount>
INLINE void rotate(F32* x) {
  UNROLL for (int i = 0; i < kCount; ++i) apply_signs(x + i * kRotationVectors);
  mix_lanes<kCount * kRotationVectors>(x);
  UNROLL for (int i = 0; i < kCount; ++i) mix_vectors<kRotationVectors>(x + i * kRotationVectors);
}

INLINE void rotate_back(F32* x) {
  mix_vectors<kRotationVectors>(x);
  mix_lanes<kRotationVectors>(x);
  apply_signs(x);
}

// `x` is 64 inputs, one a vector, with an output in each lane.
INLINE void rotate_columns(F32* x) {
  for (int i = 0; i < kRotation; ++i) x[i] *= kRotationSigns.of[i];
  mix_vectors<kRotation>(x);
}

}  // namespace selfright::SELFRIGHT_ISA
