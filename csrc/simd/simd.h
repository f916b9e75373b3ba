// This build's instruction set, and the helpers and mathematics that all of them share.
#pragma once

#include <algorithm>
#include <limits>
#include <type_traits>
#include <utility>

#include SELFRIGHT_ISA_HEADER
#include "kernels.h"

// Picks lanes of two vectors by constant indices. GCC gained the first form only in version 12.
#if defined(__clang__) || __GNUC__ >= 12
#define SHUFFLE(Indices, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(Indices, a, b, ...) __builtin_shuffle(a, b, Indices{__VA_ARGS__})
#endif

namespace selfright::SELFRIGHT_ISA {

constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kAccumulators = kTileRows * kTileVectors;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Stops the compiler from regrouping a chain of sums, which would spill the tile's registers.
template <class V>
INLINE V pinned(V sum) {
#if defined(__x86_64__) && !defined(SELFRIGHT_EMULATE)
  __asm__ volatile("" : "+v"(sum));
#elif defined(__aarch64__)
  __asm__ volatile("" : "+w"(sum));
#endif
  return sum;
}

// Stops the compiler from keeping each row's address, plus each offset, in a register of its own.
template <class T>
INLINE T* pinned_address(T* address) {
  __asm__("" : "+r"(address));
  return address;
}

INLINE F32 splat(float x) { return x - F32{}; }
INLINE F32 to_float(I32 x) { return __builtin_convertvector(x, F32); }
INLINE F32 abs(F32 x) { return F32(U32(x) & 0x7FFFFFFF); }

// Both return b if either is NaN.
template <class V>
INLINE V max(V a, V b) {
  return a > b ? a : b;
}
template <class V>
INLINE V min(V a, V b) {
  return a < b ? a : b;
}

// The larger absolute value, or NaN if either is NaN, so that a scale passes a NaN on.
INLINE F32 max_abs(F32 largest, F32 x) { return F32(max(I32(largest), I32(abs(x)))); }

// To nearest even, for |x| < 2^22: the sum's last bits are the integer.
constexpr float kRounder = 0x1.8p23f;
INLINE F32 round(F32 x) { return (x + kRounder) - kRounder; }
INLINE I32 round_to_int(F32 x) { return I32(U32(x + kRounder) - U32(splat(kRounder))); }

INLINE I32 lane_numbers() {
  return []<int... kLane>(std::integer_sequence<int, kLane...>) { return I32{kLane...}; }
  (std::make_integer_sequence<int, kLanes>());
}

// Lane i takes lane i ^ kDistance.
template <int kDistance, class V>
INLINE V swap_lanes(V x) {
  return []<int... kLane>(V v, std::integer_sequence<int, kLane...>) {
    return SHUFFLE(I32, v, v, (kLane ^ kDistance)...);
  }
  (x, std::make_integer_sequence<int, kLanes>());
}

// Combines all lanes in a fixed tree. Each gets the result.
template <int kDistance = kLanes / 2, class V, class Combine>
INLINE V across_lanes(V x, Combine combine) {
  x = combine(x, swap_lanes<kDistance>(x));
  if constexpr (kDistance > 1) return across_lanes<kDistance / 2>(x, combine);
  return x;
}

template <class V>
INLINE auto sum_of_lanes(V x) {
  return across_lanes(x, [](V a, V b) { return a + b; })[0];
}

template <class V>
INLINE auto max_of_lanes(V x) {
  return across_lanes(x, [](V a, V b) { return max(a, b); })[0];
}

// Addresses `count` floats at `index` of any row. Missing lanes read as zero.
struct Lanes {
  INLINE F32 load(const float* row) const {
    if (count == kLanes) return SELFRIGHT_ISA::load(row + index);
    F32 value = {};
    std::memcpy(&value, row + index, count * sizeof(float));
    return value;
  }
  INLINE void store(float* row, F32 value) const {
    if (count == kLanes) return SELFRIGHT_ISA::store(row + index, value);
    std::memcpy(row + index, &value, count * sizeof(float));
  }
  INLINE I32 present() const { return lane_numbers() < count; }

  int index;
  int count;
};

template <class Body>
INLINE void for_lanes(int width, Body body) {
  int index = 0;
  for (; index + kLanes <= width; index += kLanes) body(Lanes{index, kLanes});
  if (index < width) body(Lanes{index, width - index});
}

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

struct MultiplyAdd {
  static INLINE F32 apply(F32 a, F32 b, F32 sum) { return fma(a, b, sum); }
};

// Sums that live in registers. With `resume` they carry on from what was saved, which is exact.
template <int kRows, int kVectors>
struct Tile {
  INLINE Tile(const float* from, size_t stride, bool resume) {
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        of[r][v] = resume ? load(from + r * stride + v * kLanes) : F32{};
      }
    }
  }

  // of[r][v] += scalars[r * stride] * vector(v), holding the shorter side in registers.
  template <class Arithmetic = MultiplyAdd, class Load>
  INLINE void add_outer_product(const float* scalars, size_t stride, Load vector) {
    if constexpr (kRows < kVectors) {
      F32 held[kRows];
      UNROLL for (int r = 0; r < kRows; ++r) held[r] = splat(scalars[r * stride]);
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const F32 passing = vector(v);
        UNROLL for (int r = 0; r < kRows; ++r) of[r][v] =
            pinned(Arithmetic::apply(held[r], passing, of[r][v]));
      }
    } else {
      F32 held[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) held[v] = vector(v);
      UNROLL for (int r = 0; r < kRows; ++r) {
        const F32 passing = splat(scalars[r * stride]);
        UNROLL for (int v = 0; v < kVectors; ++v) of[r][v] =
            pinned(Arithmetic::apply(held[v], passing, of[r][v]));
      }
    }
  }

  INLINE void save(float* to, size_t stride) const {
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) store(to + r * stride + v * kLanes, of[r][v]);
    }
  }

  F32 of[kRows][kVectors];
};

// Calls body with `count`, from 1 to kMost, as a compile-time constant.
template <int kMost, class Body>
INLINE void with_constant(int count, Body body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, body);
  }
  body(std::integral_constant<int, kMost>());
}

// Calls body(first, count) on nearly equal runs of at most kMost rows: a last tile of one row would
// leave the arithmetic units idle.
template <int kMost, class Body>
INLINE void for_tiles(int rows, Body body) {
  for (int first = 0, tiles = divide_up(rows, kMost); tiles > 0; --tiles) {
    const int count = divide_up(rows - first, tiles);
    with_constant<kMost>(count, [&](auto constant) INLINED { body(first, constant); });
    first += count;
  }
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
    case Activation::sigmoid:
      return sigmoid(x);
    default:
      return x;
  }
}

// Calls body(row) for each row, in tasks large enough to be worth another thread's while.
template <class Body>
void for_rows(ThreadPool& pool, int rows, int width, const Body& body) {
  const int rows_per_task = divide_up(4096, width);
  pool.run(divide_up(rows, rows_per_task), [&](size_t task) {
    const int first = int(task) * rows_per_task;
    for (int row = first; row < std::min(rows, first + rows_per_task); ++row) body(row);
  });
}

}  // namespace selfright::SELFRIGHT_ISA
