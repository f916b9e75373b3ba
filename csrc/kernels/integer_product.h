// Rows of 8-bit activations times one panel of 4-bit or 8-bit weights.
//
// A block's integer sum is exact on every instruction set, and blocks are added in order.
#pragma once

#include "kernels/decoders.h"
#include "kernels/prefetch.h"
#include "kernels/rotation.h"

namespace selfright::SELFRIGHT_ISA {

// Precedes each block's signed bytes in a quantised row.
struct BlockHeader {
  float scale;
  float scaled_sum;  // what an affine format's offset multiplies
  // Weights are stored unsigned. Starting a sum from these takes their zero point off for free.
  uint32_t start_for_bytes;
  uint32_t start_for_nibbles;
};

inline size_t quantized_row_bytes(const Layout& layout) {
  // An odd number of cache lines keeps a tile's rows in different cache sets.
  const size_t bytes = layout.depth / layout.block * (sizeof(BlockHeader) + layout.block);
  return round_up(bytes, kCacheLine) | kCacheLine;
}

// The scale bounds each neighbouring pair's sum, as well as each value, by 127. After rounding,
// two products with unsigned bytes then total at most 255 * 128, which fits the 16 bits that AVX2
// adds them in. That spares the usual sign-moving instruction, a third of the multiplier's work.
template <int kBlock>
void quantize_row(const float* x, int depth, std::byte* out) {
  constexpr int kVectors = kBlock / kLanes;
  constexpr bool kRotated = kBlock == kRotation;
  for (int k = 0; k < depth; k += kBlock, out += sizeof(BlockHeader) + kBlock) {
    F32 values[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) values[v] = load(x + k + v * kLanes);
    if constexpr (kRotated) rotate(values);
    F32 bound = {};
    UNROLL for (const F32 value : values) {
      bound = max_abs(max_abs(bound, value), value + swap_lanes<1>(value));
    }
    bound = across_lanes(bound, [](F32 a, F32 b) { return max_abs(a, b); });
    const F32 inverse = bound > 1e-30f ? 127.0f / bound : F32{};
    U32 sums = {};
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const I32 rounded = round_to_int(values[v] * inverse);
      store_bytes(out + sizeof(BlockHeader) + v * kLanes, rounded);
      sums += U32(rounded);
    }
    const uint32_t sum = sum_of_lanes(sums);
    const float scale = bound[0] / 127;
    BlockHeader header{scale, scale * float(int32_t(sum)), sum * kByteShift, 0};
    if constexpr (kRotated) {
      header.start_for_bytes -= 128 * sum;
#ifdef SELFRIGHT_PAIRED_BYTES
      // One start for each 16-bit half of a lane. They may wrap: the final sums are in range.
      const uint32_t upper = sum_of_lanes(sums & U32((lane_numbers() & 2) != 0));
      header.start_for_nibbles = (8 * (upper - sum) & 0xFFFF) - (8 * upper << 16);
#else
      header.start_for_nibbles -= 8 * sum;
#endif
    }
    store(out, header);
  }
}

struct ByteSums {
  using Sum = I32;
  static INLINE Sum add(Sum sum, U8 weights, I32 x) { return dot_bytes(sum, weights, x); }
  static INLINE I32 finish(Sum sum) { return sum; }
};

#ifdef SELFRIGHT_PAIRED_BYTES
// Products with nibbles are small enough for a whole block to add up in 16 bits.
struct NibbleSums {
  using Sum = U16;
  static INLINE Sum add(Sum sum, U8 weights, I32 x) { return sum + multiply_pairs(weights, x); }
  static INLINE I32 finish(Sum sum) { return add_pairs(sum); }
};
constexpr int kIntegerRows = std::max(2, kTileRows - 2);  // products need registers of their own
#else
using NibbleSums = ByteSums;
constexpr int kIntegerRows = kTileRows;
#endif

// Writes kVectors vectors of sums, from `first_vector` on, for each of kRows rows.
template <Format kFormat, int kRows, int kVectors>
__attribute__((noinline)) void integer_tile(const Layout& layout, const std::byte* panel,
                                            int first_vector, const std::byte* x, size_t stride,
                                            float* sums, Prefetcher& shared) {
  constexpr bool kNibbles = kFormat == Format::affine4 || kFormat == Format::rotated4;
  constexpr bool kRotated = kFormat == Format::rotated4 || kFormat == Format::rotated8;
  constexpr int kStepBytes = kNibbles ? kPanelLine : 2 * kPanelLine;  // a step is 8 inputs
  constexpr int kFetches = kStepBytes * kVectors / kPanelVectors / kCacheLine;
  constexpr bool kOnlyTile = 2 * kRows < kIntegerRows;  // any of several tiles has more rows
  using Sums = std::conditional_t<kNibbles, NibbleSums, ByteSums>;

  const auto for_tile = [](auto body) INLINED {
    UNROLL for (int v = 0; v < kVectors; ++v) { UNROLL for (int r = 0; r < kRows; ++r) body(r, v); }
  };
  // Kept in memory on purpose: the block's integer sums need the registers.
  volatile F32 totals[kRows][kVectors];
  Prefetcher next = shared;
  const int block = kRotated ? kRotation : layout.block;
  const int depth = layout.depth;
  const int group = layout.group;
  const bool compact = layout.compact;
  const size_t header_bytes = layout.group_header_bytes();
  const std::byte* group_header = nullptr;
  panel += first_vector * kVectorBytes;
  sums += first_vector * kLanes;
  const std::byte* at = panel;

  for_tile([&](int r, int v) INLINED { totals[r][v] = F32{}; });
  for (int k = 0, group_end = 0; k < depth; k += block) {
    if (k == group_end) {
      group_header = at - first_vector * kVectorBytes;
      at += header_bytes;
      group_end += group;
    }
    next.fetch<kRotated ? 1 : 2, kOnlyTile>();
    const std::byte* block_header = x;
    x += sizeof(BlockHeader);
    typename Sums::Sum sum[kRows][kVectors];
    for_tile([&](int r, int v) INLINED {
      const size_t start = kNibbles ? offsetof(BlockHeader, start_for_nibbles)
                                    : offsetof(BlockHeader, start_for_bytes);
      sum[r][v] = typename Sums::Sum(repeat_word(block_header + r * stride + start));
    });
    const auto add_step = [&]() INLINED {
      next.fetch<kFetches, kOnlyTile>();
      UNROLL for (int word = 0; word < 2; ++word) {
        U8 weights[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v) {
          const U16 stored = load<U16>(at + (kNibbles ? 0 : word * kPanelLine) + v * kVectorBytes);
          weights[v] =
              kNibbles ? U8(stored >> 4 * word & 0x0F0F) : U8(stored) ^ uint8_t(kByteShift);
        }
        UNROLL for (int r = 0; r < kRows; ++r) {
          const I32 four = repeat_word(x + r * stride + 4 * word);
          UNROLL for (int v = 0; v < kVectors; ++v) {
            sum[r][v] = pinned(Sums::add(sum[r][v], weights[v], four));
          }
        }
      }
      at += kStepBytes;
      x += 8;
    };
    if constexpr (kRotated) {
      UNROLL for (int step = 0; step < kRotation / 8; ++step) add_step();
    } else {
      for (const std::byte* const end = x + block; x != end;) add_step();
    }

    UNROLL for (int v = 0; v < kVectors; ++v) {
      const GroupScale weight(kFormat, compact, group_header, first_vector + v);
      UNROLL for (int r = 0; r < kRows; ++r) {
        const std::byte* header = block_header + r * stride;
        F32 scale = splat(load<float>(header + offsetof(BlockHeader, scale)));
        if constexpr (kFormat != Format::rotated8) scale *= weight.scale;
        F32 result = fma(to_float(Sums::finish(sum[r][v])), scale, totals[r][v]);
        if constexpr (!kRotated) {
          const float scaled_sum = load<float>(header + offsetof(BlockHeader, scaled_sum));
          result = fma(weight.offset, splat(scaled_sum), result);
        }
        totals[r][v] = result;
      }
    }
  }
  for_tile([&](int r, int v) INLINED {
    F32 total = totals[r][v];
    if constexpr (kFormat == Format::rotated8) total *= load(panel + v * kVectorBytes);
    store(sums + r * kPanel + v * kLanes, total);
  });
  shared = next;
}

template <Format kFormat>
void integer_tiles(const Layout& layout, const std::byte* panel, const std::byte* x, size_t stride,
                   int rows, float* sums) {
  constexpr int kOnePassRows = std::max(1, kIntegerRows * kTileVectors / kPanelVectors);
  const size_t bytes = layout.max_panel_bytes();
  const size_t value_lines = size_t(layout.depth) * kPanel * layout.bits() / 8 / kCacheLine;
  const size_t extra_fetches = layout.depth / layout.block * (layout.is_rotated() ? 1 : 2);
  if (rows <= kOnePassRows) {
    Prefetcher next(panel + kStreamAhead, bytes, value_lines + extra_fetches);
    return with_constant<kOnePassRows>(rows, [&](auto count) {
      integer_tile<kFormat, count(), kPanelVectors>(layout, panel, 0, x, stride, sums, next);
    });
  }
  const size_t fetches = value_lines + extra_fetches * kPanelVectors / kTileVectors;
  Prefetcher next(panel + bytes, bytes, fetches * divide_up(rows, kIntegerRows));
  for_tiles<kIntegerRows>(rows, [&](int row, auto count) INLINED {
    for (int v = 0; v < kPanelVectors; v += kTileVectors) {
      integer_tile<kFormat, count(), kTileVectors>(layout, panel, v, x + row * stride, stride,
                                                   sums + row * kPanel, next);
    }
  });
}

// Writes [rows][32] sums.
inline void integer_product(const Layout& layout, const std::byte* panel, const std::byte* x,
                            size_t stride, int rows, float* sums) {
  const auto tiles = layout.format == Format::rotated4   ? integer_tiles<Format::rotated4>
                     : layout.format == Format::rotated8 ? integer_tiles<Format::rotated8>
                     : layout.format == Format::affine4  ? integer_tiles<Format::affine4>
                                                         : integer_tiles<Format::affine8>;
  tiles(layout, panel, x, stride, rows, sums);
}

}  // namespace selfright::SELFRIGHT_ISA
