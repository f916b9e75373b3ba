// Rows of 8-bit activations times panels of affine 4-bit or 8-bit weights.
//
// A block's integer sum is exact on every instruction set, and blocks are added in order.
#pragma once

#include "kernels/decoders.h"
#include "kernels/prefetch.h"
#include "kernels/quantized_rows.h"

namespace selfright::SELFRIGHT_ISA {

struct ByteSums {
  using Sum = I32;
  template <int kCount>
  static INLINE void add(Sum (&sums)[kCount], const U8* weights, I32 x) {
    UNROLL for (int v = 0; v < kCount; ++v) sums[v] = pinned(dot_bytes(sums[v], weights[v], x));
  }
  static INLINE I32 finish(Sum sum) { return sum; }
};

#ifdef SELFRIGHT_PAIRED_BYTES
// Products with nibbles are small enough for a whole block to add up in 16 bits.
struct NibbleSums {
  using Sum = U16;
  template <int kCount>
  static INLINE void add(Sum (&sums)[kCount], const U8* weights, I32 x) {
    // Two products and then two sums share Zen's pipes out better than one of each by turns.
    UNROLL for (int v = 0; v < kCount; v += 2) {
      const U16 first = pinned(multiply_pairs(weights[v], x));
      const U16 second = pinned(multiply_pairs(weights[v + 1], x));
      sums[v] = pinned(add_in_place(sums[v], first));
      sums[v + 1] = pinned(add_in_place(sums[v + 1], second));
    }
  }
  static INLINE I32 finish(Sum sum) { return add_pairs(sum); }
};
constexpr int kIntegerRows = std::max(2, kTileRows - 2);  // products need registers of their own
// Unpacking nibbles takes the pipes that the sums need, so this many rows share one unpacked copy.
constexpr int kLeastUnpackedRows = 24;
#else
using NibbleSums = ByteSums;
constexpr int kIntegerRows = kTileRows;
constexpr int kLeastUnpackedRows = 0;  // never
#endif

constexpr int kOnePassRows = std::max(1, kIntegerRows* kTileVectors / kPanelVectors);

// Panels of one size, and rows of quantised activations.
struct IntegerOperands {
  const Layout& layout;
  const std::byte* panel;
  size_t panel_stride;
  const std::byte* x;
  size_t stride;
};

// Adds the products of 8 inputs.
template <bool kPacked, class Sums, int kRows, int kVectors>
INLINE void add_step(typename Sums::Sum (&sum)[kRows][kVectors], const std::byte* at,
                     const std::byte* x, size_t stride) {
  UNROLL for (int word = 0; word < 2; ++word) {
    U8 weights[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const U16 stored = load<U16>(at + (kPacked ? 0 : word * kPanelLine) + v * kVectorBytes);
      weights[v] = kPacked ? U8(stored >> 4 * word & 0x0F0F) : U8(stored) ^ uint8_t(kByteShift);
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      const I32 four = repeat_word(x + r * stride + 4 * word);
      Sums::add(sum[r], weights, four);
    }
  }
}

// Writes kVectors vectors of sums, from `first_vector` on, for each of kRows rows of each panel.
template <Format kFormat, int kRows, int kVectors, int kPanels, bool kUnpacked = false>
__attribute__((noinline)) void integer_tile(const IntegerOperands& in, int first_vector,
                                            float* sums, Prefetcher& shared) {
  constexpr bool kNibbles = kFormat == Format::affine4;
  constexpr bool kPacked = kNibbles && !kUnpacked;
  static_assert(!kUnpacked || kByteShift == 0, "unpacked nibbles are read as bytes, unshifted");
  constexpr int kStepBytes = kPacked ? kPanelLine : 2 * kPanelLine;  // a step is 8 inputs
  constexpr bool kOnlyTile = 2 * kRows < kIntegerRows;  // any of several tiles has more rows
  using Sums = std::conditional_t<kNibbles, NibbleSums, ByteSums>;

  const auto for_tile = [](auto body) INLINED {
    UNROLL for (int p = 0; p < kPanels; ++p) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        UNROLL for (int r = 0; r < kRows; ++r) body(p, r, v);
      }
    }
  };
  // Kept in memory on purpose: the block's integer sums need the registers.
  volatile F32 totals[kPanels][kRows][kVectors];
  Prefetcher next = shared;
  const int block = in.layout.block;
  const int depth = in.layout.depth;
  const int group = in.layout.group;
  const bool compact = in.layout.compact;
  const size_t header_bytes = in.layout.group_header_bytes();
  const size_t panel_stride = in.panel_stride;
  const size_t stride = in.stride;
  const std::byte* x = in.x;
  const std::byte* group_header = nullptr;
  const std::byte* at = in.panel + first_vector * kVectorBytes;
  sums += first_vector * kLanes;

  for_tile([&](int p, int r, int v) INLINED { totals[p][r][v] = F32{}; });
  for (int k = 0, group_end = 0; k < depth; k += block) {
    if (k == group_end) {
      group_header = at - first_vector * kVectorBytes;
      at += header_bytes;
      group_end += group;
    }
    UNROLL for (int p = 0; p < kPanels; ++p) next.fetch<2, kOnlyTile, kPanels>(p, panel_stride);
    const std::byte* block_header = x;
    x += sizeof(BlockHeader);
    typename Sums::Sum sum[kPanels][kRows][kVectors];
    for_tile([&](int p, int r, int v) INLINED {
      const std::byte* start = block_header + r * stride + offsetof(BlockHeader, start_for_bytes);
      sum[p][r][v] = typename Sums::Sum(kNibbles ? I32{} : repeat_word(start));
    });
    for (const std::byte* const end = x + block; x != end; x += 8, at += kStepBytes) {
      UNROLL for (int p = 0; p < kPanels; ++p) {
        constexpr int kStoredBytes = (kNibbles ? 1 : 2) * kVectors * kVectorBytes;
        next.fetch<kStoredBytes / kCacheLine, kOnlyTile, kPanels>(p, panel_stride);
        add_step<kPacked, Sums>(sum[p], at + p * panel_stride, x, stride);
      }
    }

    for_tile([&](int p, int r, int v) INLINED {
      const GroupScale weight(compact, group_header + p * panel_stride, first_vector + v);
      const std::byte* header = block_header + r * stride;
      const F32 scale = weight.scale * load<float>(header + offsetof(BlockHeader, scale));
      const F32 result = fma(to_float(Sums::finish(sum[p][r][v])), scale, totals[p][r][v]);
      const float scaled_sum = load<float>(header + offsetof(BlockHeader, scaled_sum));
      totals[p][r][v] = fma(weight.offset, splat(scaled_sum), result);
    });
  }
  for_tile([&](int p, int r, int v) INLINED {
    store<F32>(sums + (p * kRows + r) * kPanel + v * kLanes, totals[p][r][v]);
  });
  shared = next;
}

// Copies a panel of nibbles, with a byte for each.
inline const std::byte* unpack_nibbles(const Layout& layout, const std::byte* panel) {
  static thread_local Scratch scratch;
  std::byte* const unpacked = scratch.get<std::byte>(2 * layout.max_panel_bytes());
  const size_t header_bytes = layout.group_header_bytes();
  const int depth = layout.depth, group = layout.group;
  std::byte* to = unpacked;
  for (int k = 0; k < depth; k += group) {
    for (size_t i = 0; i < header_bytes; i += kVectorBytes) store(to + i, load<U8>(panel + i));
    panel += header_bytes;
    to += header_bytes;
    for (int left = std::min(group, depth - k); left > 0; left -= 8) {
      UNROLL for (int i = 0; i < kPanelLine; i += kVectorBytes) {
        const U16 stored = load<U16>(panel + i);
        store(to + i, U16(stored & 0x0F0F));
        store(to + kPanelLine + i, U16(stored >> 4 & 0x0F0F));
      }
      panel += kPanelLine;
      to += 2 * kPanelLine;
    }
  }
  return unpacked;
}

template <Format kFormat>
void integer_tiles(IntegerOperands in, int panels, int rows, float* sums) {
  const Layout& layout = in.layout;
  const std::byte* const stored = in.panel;
  const size_t bytes = layout.max_panel_bytes();
  const size_t value_lines = size_t(layout.depth) * kPanel * layout.bits() / 8 / kCacheLine;
  const size_t extra_fetches = layout.depth / layout.block * 2;
  if (rows <= kOnePassRows) {
    Prefetcher next(stored + kStreamAhead / panels, bytes, value_lines + extra_fetches);
    return with_constant<kOnePassRows>(rows, [&](auto count) {
      with_constant<(count() <= kSideBySideRows ? kStreams : 1)>(panels, [&](auto streams) {
        integer_tile<kFormat, count(), kPanelVectors, streams()>(in, 0, sums, next);
      });
    });
  }
  const auto in_tiles = [&]<bool kUnpacked>(std::bool_constant<kUnpacked>) INLINED {
    constexpr int kMost = kUnpacked ? kTileRows : kIntegerRows;
    const size_t fetches = value_lines + extra_fetches * kPanelVectors / kTileVectors;
    Prefetcher next(stored + bytes, bytes, fetches * divide_up(rows, kMost));
    for_tiles<kMost>(rows, [&](int row, auto count) INLINED {
      for (int v = 0; v < kPanelVectors; v += kTileVectors) {
        integer_tile<kFormat, count(), kTileVectors, 1, kUnpacked>(in, v, sums + row * kPanel,
                                                                   next);
      }
      in.x += count() * in.stride;
    });
  };
  if constexpr (kLeastUnpackedRows > 0 && kFormat == Format::affine4) {
    if (rows >= kLeastUnpackedRows) {
      in.panel = unpack_nibbles(layout, stored);
      return in_tiles(std::true_type());
    }
  }
  in_tiles(std::false_type());
}

// Writes [panels][rows][32] sums. Several panels need at most kSideBySideRows rows.
inline void integer_product(const IntegerOperands& in, int panels, int rows, float* sums) {
  const auto tiles = in.layout.format == Format::affine4 ? integer_tiles<Format::affine4>
                                                         : integer_tiles<Format::affine8>;
  tiles(in, panels, rows, sums);
}

}  // namespace selfright::SELFRIGHT_ISA
