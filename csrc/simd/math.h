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

// For a row of any size. add(lanes, sum) returns the sum with those lanes' terms.
template <class Add>
INLINE float sum_over_row(int size, Add add) {
  F32 sums[kSweepVectors] = {};
  const int whole = size / kSweep * kSweep;
  for (int i = 0; i < whole; i += kSweep) {
    UNROLL for (int v = 0; v < kSweepVectors; ++v) sums[v] = add({i + v * kLanes, kLanes}, sums[v]);
  }
  F32 sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  for_lanes(size - whole,
            [&](Lanes lanes) INLINED { sum = add({whole + lanes.index, lanes.count}, sum); });
  return sum_of_lanes(sum);
}

inline float sum_of_squares(const float* x, int size, float mean = 0) {
  return sum_over_row(size, [&](Lanes lanes, F32 squares) INLINED {
    const F32 centred = lanes.present() ? lanes.load(x) - mean : F32{};
    return fma(centred, centred, squares);
  });
}

// The terms run from the highest power down. Here and below, the vectors take each stage together,
// since one alone is a chain too long for the CPU to overlap with the next.
template <int kCount, int kTerms>
INLINE void polynomial_each(F32 (&x)[kCount], const float (&terms)[kTerms]) {
  F32 series[kCount];
  UNROLL for (F32& sum : series) sum = splat(terms[0]);
  UNROLL for (int i = 1; i < kTerms; ++i) {
    UNROLL for (int v = 0; v < kCount; ++v) series[v] =
        pinned(fma(series[v], x[v], splat(terms[i])));
  }
  UNROLL for (int v = 0; v < kCount; ++v) x[v] = series[v];
}

// Within 2 ulp. Exactly 0 below -87, capped above 88, and NaN for NaN.
template <int kCount>
INLINE void exp_each(F32 (&x)[kCount]) {
  F32 power[kCount];
  UNROLL for (int v = 0; v < kCount; ++v) {
    const F32 bounded = min(splat(88), max(splat(-87), x[v]));
    const F32 shifted = fma(bounded, splat(1.44269504f), splat(kRounder));
    const F32 n = shifted - kRounder;
    power[v] = F32((U32(shifted) + 127) << 23 & ~U32(x[v] < -87.0f));
    x[v] = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), bounded));
  }
  polynomial_each(x, {1.0f / 5040, 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1});
  UNROLL for (int v = 0; v < kCount; ++v) x[v] *= power[v];
}

INLINE F32 exp(F32 x) {
  F32 one[] = {x};
  exp_each(one);
  return one[0];
}

// 2^x for |x| <= 0.5, within 2e-7 of itself, and exactly 1 at 0.
template <int kCount>
INLINE void exp2_of_fractions(F32 (&x)[kCount]) {
  polynomial_each(x, {1.32647423e-3f, 9.67151798e-3f, 0.0555073376f, 0.24022242f, 0.693146978f, 1});
}

// A softmax's weights, for x <= 0, in two thirds of exp's time. Its error is under 3e-7, but grows
// against a tiny result. Exactly 0 below -88, and NaN for NaN.
template <int kCount>
INLINE void exp_of_negatives(F32 (&x)[kCount]) {
  constexpr float kBiased = kRounder + 127;
  F32 shifted[kCount];
  UNROLL for (int v = 0; v < kCount; ++v) {
    const F32 exponent = max(splat(-127), x[v] * 1.44269504f);
    shifted[v] = exponent + kBiased;
    x[v] = exponent - (shifted[v] - kBiased);
  }
  exp2_of_fractions(x);
  UNROLL for (int v = 0; v < kCount; ++v) x[v] *= F32(U32(shifted[v]) << 23);
}

template <int kCount>
INLINE void sigmoid_each(F32 (&x)[kCount]) {
  UNROLL for (F32& value : x) value = -value;
  exp_each(x);
  UNROLL for (F32& value : x) value = 1.0f / (1.0f + value);
}

// x times the standard normal distribution function, within 2e-7 * max(1, |x|). The function's
// tail is 2 to the power of a polynomial, so nothing is divided. Both polynomials are minimax fits.
template <int kCount>
INLINE void gelu_each(F32 (&x)[kCount]) {
  F32 size[kCount], tail[kCount], shifted[kCount];
  UNROLL for (int v = 0; v < kCount; ++v) tail[v] = size[v] = min(splat(6.5f), abs(x[v]));
  polynomial_each(tail, {6.46730548e-6f, -3.61835409e-5f, -4.79467314e-4f, 7.47754963e-3f,
                         -0.0527529385f, -0.45913626f, -1.15111166f, -1});
  UNROLL for (int v = 0; v < kCount; ++v) {
    shifted[v] = tail[v] + kRounder;
    tail[v] -= shifted[v] - kRounder;
  }
  exp2_of_fractions(tail);
  UNROLL for (int v = 0; v < kCount; ++v) {
    x[v] = fma(-size[v], F32(U32(tail[v]) + (U32(shifted[v]) << 23)), max(F32{}, x[v]));
  }
}

template <int kCount>
INLINE void activate_each(F32 (&x)[kCount], Activation activation) {
  if (activation == Activation::gelu) return gelu_each(x);
  if (activation == Activation::sigmoid) return sigmoid_each(x);
  if (activation == Activation::silu || activation == Activation::gelu_tanh) {
    F32 gates[kCount];
    UNROLL for (int v = 0; v < kCount; ++v) {
      gates[v] = activation == Activation::silu
                     ? x[v]
                     : 1.595769122f * fma(0.044715f * x[v], x[v] * x[v], x[v]);
    }
    sigmoid_each(gates);
    UNROLL for (int v = 0; v < kCount; ++v) x[v] *= gates[v];
  } else if (activation == Activation::relu || activation == Activation::relu2) {
    UNROLL for (F32& value : x) {
      value = max(F32{}, value);
      if (activation == Activation::relu2) value *= value;
    }
  }
}

INLINE F32 activate(F32 x, Activation activation) {
  F32 one[] = {x};
  activate_each(one, activation);
  return one[0];
}

INLINE F32 sigmoid(F32 x) { return activate(x, Activation::sigmoid); }

}  // namespace selfright::SELFRIGHT_ISA
