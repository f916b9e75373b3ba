// Reads the parts of a panel in Format::coded.
//
// A panel is a row of spans. A span is a line of float32 factors for its scales, another for its
// offsets if it has any, and then its chunks. A chunk is 32 inputs: each group's scales and
// offsets, and then a line for each bit of a code. The first lines hold each code's low two or four
// bits, and the others what is left of it.
#pragma once

#include "kernels/tiles.h"

namespace selfright::SELFRIGHT_ISA {

constexpr int kChunkWords = kChunk / 4;

constexpr int low_bits(int bits) { return bits < 4 ? 2 : 4; }

// The codes of a chunk's inputs from 4 * word on, a byte each, for one vector of outputs.
INLINE U8 read_codes(int bits, const std::byte* lines, int word) {
  const auto field = [&](int first_line, int width, int to) INLINED {
    const U16 stored = load<U16>(lines + (first_line + word * width / 8) * kPanelLine);
    const int from = word * width % 8;
    const U16 moved = from >= to ? stored >> (from - to) : stored << (to - from);
    const uint16_t mask = uint16_t(0x0101 * ((1 << width) - 1) << to);
    return moved & mask;
  };
  const int low = low_bits(bits);
  return U8(bits > low ? field(0, low, 0) | field(low, bits - low, low) : field(0, low, 0));
}

// A 16-byte table, as look_up wants it.
INLINE U8 repeat_table(const void* table) {
  std::byte repeated[kVectorBytes];
  for (int i = 0; i < kVectorBytes; i += 16) std::memcpy(repeated + i, table, 16);
  return load<U8>(repeated);
}

INLINE U8 look_up_levels(U8 table, U8 codes) {
#ifdef SELFRIGHT_NO_SHUFFLES
  U8 levels;
  for (int i = 0; i < kVectorBytes; ++i) levels[i] = table[codes[i]];
  return levels;
#else
  return look_up(table, codes);
#endif
}

// One vector of a group's scales, times their span's factors.
INLINE F32 read_scales(ScaleType type, const std::byte* header, const std::byte* factors, int v) {
  const F32 factor = load(factors + v * kVectorBytes);
  if (type == ScaleType::float16) return load_halves(header + 2 * v * kLanes) * factor;
  const I32 bytes = widen_bytes(header + v * kLanes);
  if (type == ScaleType::int8) return to_float(bytes) * factor;
  // The least power of two, 2^-127, reads as zero: a subnormal would slow every product with it.
  if (type == ScaleType::e8m0) return F32(U32(bytes) << 23 & 0x7F800000) * factor;
  // Likewise no subnormal is made. An e4m3 that is one reads as (itself + 2^-6) / 2 at first.
  const F32 normal = F32((U32(bytes) << 20 & 0x07F00000) + (120 << 23));
  const F32 size = min(normal, fma(normal, splat(2), splat(-0x1p-6f)));
  return F32(U32(size) | (U32(bytes) & 0x80000000)) * factor;
}

// A format with offsets has int8 scales, and these follow them.
INLINE F32 read_offsets(const std::byte* header, const std::byte* factors, int v) {
  return read_scales(ScaleType::int8, header + kPanel, factors + kPanelLine, v);
}

}  // namespace selfright::SELFRIGHT_ISA
