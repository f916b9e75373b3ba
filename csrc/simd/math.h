// Sums over a row, and the elementary functions. Each has one fixed order of arithmetic.
#pragma once

#include "kernels.h"
#include "simd/simd.h"

namespace selfright::SELFRIGHT_ISA {

// Several vectors at once, so that a long loop is not bound by one sum's latency.
constexpr int kSweepVectors = 4;
constexpr int kSweep = kSweepVectors * kLanes;

// Folds visit(index) over a padded array, with four accumulators.
template <class Visit, class Combine>
INLINE float sweep(int size, float start, Visit visit, Combine combine) {
  F32 folds[4] = {splat(start), splat(start), splat(start), splat(start)};
  for (int i = 0; i < size; i += kSweep) {
    UNROLL for (int v = 0; v < 4; ++v) folds[v] = combine(visit(i + v * kLanes), folds[v]);
  }
  return across_lanes(combine(combine(folds[0], folds[1]), combine(folds[2], folds[3])),
                      combine)[0];
}

template <class Visit>
INLINE float sweep_sum(int size, Visit visit) {
  return sweep(size, 0, visit, [](F32 a, F32 b) { return a + b; });
}

inline float largest(const float* values, int size) {
  return sweep(
      size, -kInfinity, [&](int i) INLINED { return load(values + i); },
      [](F32 a, F32 b) { return max(a, b); });
}

inline bool all_finite(const float* values, int size) {
  F32 magnitudes = {};
  for_lanes(size,
            [&](Lanes lanes) INLINED { magnitudes = max_abs(magnitudes, lanes.load(values)); });
  return !any(I32(magnitudes) >= I32(splat(kInfinity)));
}

inline float sum_of_squares(const float* x, int size, float mean = 0) {
  F32 squares = {};
  for_lanes(size, [&](Lanes lanes) INLINED {
    const F32 centred = lanes.present() ? lanes.load(x) - mean : F32{};
    squares = fma(centred, centred, squares);
  });
  return sum_of_lanes(squares);
}

// Within 2 ulp. Exactly 0 below -87, capped above 88, and NaN for NaN. The vectors take each stage
// together, since one alone is a chain too long for the CPU to overlap with the next.
template <int kCount>
INLINE void exp_each(F32 (&x)[kCount]) {
  F32 r[kCount], power[kCount], series[kCount];
  UNROLL for (int v = 0; v < kCount; ++v) {
    const F32 bounded = min(splat(88), max(splat(-87), x[v]));
    const F32 shifted = fma(bounded, splat(1.44269504f), splat(kRounder));
    const F32 n = shifted - kRounder;
    r[v] = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), bounded));
    power[v] = F32((U32(shifted) + 127) << 23 & ~U32(x[v] < -87.0f));
    series[v] = splat(1.0f / 5040);
  }
  UNROLL for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    UNROLL for (int v = 0; v < kCount; ++v) series[v] = pinned(fma(series[v], r[v], splat(term)));
  }
  UNROLL for (int v = 0; v < kCount; ++v) x[v] = series[v] * power[v];
}

INLINE F32 exp(F32 x) {
  F32 one[] = {x};
  exp_each(one);
  return one[0];
}

INLINE F32 sigmoid(F32 x) { return 1.0f / (1.0f + exp(-x)); }

// The standard normal distribution function, by Abramowitz and Stegun's formula 7.1.26.
INLINE F32 normal_cdf(F32 x) {
  const F32 z = abs(x) * 0.707106781f;
  const F32 t = 1.0f / fma(z, splat(0.3275911f), splat(1));
  F32 series = splat(1.061405429f);
  for (const float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = fma(series, t, splat(term));
  }
  const F32 tail = 0.5f * series * t * exp(-z * z);
  return x < 0.0f ? tail : 1.0f - tail;
}

INLINE F32 activate(F32 x, Activation activation) {
  switch (activation) {
    case Activation::silu:
      return x * sigmoid(x);
    case Activation::gelu:
      return x * normal_cdf(x);
    case Activation::gelu_tanh:
      return x * sigmoid(1.595769122f * fma(0.044715f * x, x * x, x));
    case Activation::relu:
      return max(F32{}, x);
    case Activation::relu2:
      return max(F32{}, x) * max(F32{}, x);
    case Activation::sigmoid:
      return sigmoid(x);
    default:
      return x;
  }
}

}  // namespace selfright::SELFRIGHT_ISA
