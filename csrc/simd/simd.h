// This build's instruction set, and the operations on lanes that all of them share.
#pragma once

#include <limits>
#include <utility>

#include SELFRIGHT_ISA_HEADER

// Picks lanes of two vectors by constant indices. GCC gained the first form only in version 12.
#if defined(__clang__) || __GNUC__ >= 12
#define SHUFFLE(Indices, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(Indices, a, b, ...) __builtin_shuffle(a, b, Indices{__VA_ARGS__})
#endif

namespace selfright::SELFRIGHT_ISA {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// As many vectors as the registers let take a long calculation's stages together.
constexpr int kStagedVectors = kVectorBytes == 64 ? 8 : 4;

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
INLINE F32 load_bytes(const void* from) { return to_float(widen_bytes(from)); }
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

}  // namespace selfright::SELFRIGHT_ISA
