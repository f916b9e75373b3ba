// Cuts work into tiles of sums that fit the registers, and into tasks for the threads.
#pragma once

#include <algorithm>
#include <type_traits>

#include "kernels.h"
#include "simd/simd.h"

namespace selfright::SELFRIGHT_ISA {

constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kAccumulators = kTileRows * kTileVectors;

// The tile for many rows. Where the registers allow it, it is wider, which takes fewer loads for
// each product: Intel's cores manage little more than one 64-byte load a cycle beside them.
constexpr int kWideRows = kVectorBytes == 64 ? 6 : kTileRows;
constexpr int kWideVectors = kVectorBytes == 64 ? 4 : kTileVectors;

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
  int count = kMost;
  for (int first = 0, left = divide_up(rows, kMost); left > 0; --left, first += count) {
    while ((count - 1) * left >= rows - first) --count;  // quicker than dividing
    with_constant<kMost>(count, [&](auto constant) INLINED { body(first, constant); });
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
