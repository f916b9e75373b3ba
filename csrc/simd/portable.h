// Any little-endian CPU, through the compiler's vector extensions alone. See types.h.
#pragma once

#define SELFRIGHT_VECTOR_BYTES 16
#include "simd/types.h"

namespace selfright::SELFRIGHT_ISA {

constexpr int kTileRows = 3;
constexpr int kTileVectors = 4;
constexpr int kByteShift = 0;

using FourHalves = uint16_t __attribute__((vector_size(8)));
using FourBytes = int8_t __attribute__((vector_size(4)));

#define SELFRIGHT_UNFUSED
INLINE F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }

INLINE F32 load_halves(const void* from) {
  const U32 bits = __builtin_convertvector(load<FourHalves>(from), U32);
  const U32 magnitude = (bits & 0x7FFF) << 13;
  // The product moves the exponent's bias, and makes subnormals normal.
  const U32 finite = U32(F32(magnitude) * 0x1p112f);
  return F32((I32(magnitude) >= 0x0F800000 ? magnitude | 0x7F800000 : finite) | (bits & 0x8000)
                                                                                    << 16);
}

INLINE void store_halves(void* to, F32 x) {
  const U32 magnitude = U32(x) & 0x7FFFFFFF;
  // Adding 0.5 leaves a subnormal half's bits, rounded to even, at the end of the mantissa.
  const U32 subnormal = U32(F32(magnitude) + 0.5f) - 0x3F000000;
  const U32 normal = (magnitude - 0x38000000 + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  U32 bits = I32(magnitude) < 0x38800000 ? subnormal : normal;
  bits = I32(magnitude) >= 0x47800000 ? U32{} + 0x7C00 : bits;
  bits = I32(magnitude) > 0x7F800000 ? U32{} + 0x7E00 : bits;
  store(to, __builtin_convertvector(bits | (U32(x) >> 16 & 0x8000), FourHalves));
}

INLINE I32 widen_bytes(const void* from) {
  return __builtin_convertvector(load<FourBytes>(from), I32);
}

INLINE void store_bytes(void* to, I32 x) { store(to, __builtin_convertvector(x, FourBytes)); }
INLINE I32 repeat_word(const void* from) { return I32{} + load<int32_t>(from); }
INLINE bool any(I32 mask) { return (mask[0] | mask[1] | mask[2] | mask[3]) != 0; }

// Only for the packed format's table, which is eight consecutive bytes and then their negatives.
#define SELFRIGHT_NO_SHUFFLES
INLINE U8 look_up(U8 table, U8 index) { return ((index & 7) + table[0]) | U8(U16(index & 8) << 4); }

// Any order serves, as long as unzip_low undoes it. This one needs no shuffle.
INLINE U8 zip_low(U8 a, U8 b) { return U8((U16(a) & 0xFF) | U16(b) << 8); }
INLINE U8 zip_high(U8 a, U8 b) { return U8(U16(a) >> 8 | (U16(b) & 0xFF00)); }
INLINE U8 unzip_low(U16 a, U16 b) { return zip_low(U8(a), U8(b)); }

#define SELFRIGHT_PAIRED_BYTES
INLINE U16 multiply_pairs(U8 weights, I32 x) {
  return (U16(weights) & 0xFF) * U16(I16(U16(x) << 8) >> 8) +
         (U16(weights) >> 8) * U16(I16(x) >> 8);
}
INLINE U16 add_in_place(U16 sum, U16 pairs) { return sum + pairs; }
INLINE I32 add_pairs(U16 pairs) { return (I32(U32(pairs) << 16) >> 16) + (I32(pairs) >> 16); }
INLINE I32 dot_bytes(I32 sum, U8 weights, I32 x) {
  return sum + add_pairs(multiply_pairs(weights, x));
}

}  // namespace selfright::SELFRIGHT_ISA
