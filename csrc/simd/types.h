// Vector types of the width that the including instruction-set header has chosen.
//
// Arithmetic, comparisons and shifts come from the compiler's vector extensions. Each header adds
// only what those cannot say well:
//   kTileRows, kTileVectors  the tile of accumulators that fits its registers
//   fma                      a * b + c, fused unless it defines SELFRIGHT_UNFUSED
//   load_halves, store_halves    kLanes float16 values, as floats
//   widen_bytes              kLanes int8 values from memory
//   store_bytes              the low byte of each lane
//   repeat_word              four bytes from memory, in every lane
//   any                      whether a comparison held in some lane
//   look_up, zip_low, zip_high, unzip_low    byte shuffles within each 16 bytes
//   dot_bytes                sum + four products of an unsigned and a signed byte, in each lane
// If it multiplies bytes only in pairs, it defines SELFRIGHT_PAIRED_BYTES with multiply_pairs,
// add_in_place and add_pairs. If it has a bfloat16 dot product, it defines SELFRIGHT_BFLOAT16_DOTS
// with dot_bfloat16 and store_bfloat16. If its dot_bytes takes signed weights, kByteShift is the
// 128 to take off them. If its look_up serves only packed bfloat16, it defines
// SELFRIGHT_NO_SHUFFLES. If it adds two products of signed 16-bit halves to a lane faster than it
// does two FMAs, it defines SELFRIGHT_PAIR_DOTS with dot_pairs, whose sum may wrap. If it has more
// pipes for integer additions than for products, it defines SELFRIGHT_SPARE_ADDERS.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace selfright::SELFRIGHT_ISA {

constexpr int kVectorBytes = SELFRIGHT_VECTOR_BYTES;
constexpr int kLanes = kVectorBytes / 4;

using F32 = float __attribute__((vector_size(kVectorBytes)));
using I32 = int32_t __attribute__((vector_size(kVectorBytes)));
using U32 = uint32_t __attribute__((vector_size(kVectorBytes)));
using I16 = int16_t __attribute__((vector_size(kVectorBytes)));
using U16 = uint16_t __attribute__((vector_size(kVectorBytes)));
using U8 = uint8_t __attribute__((vector_size(kVectorBytes)));

// Not memcpy, which GCC turns into integer moves that cost a float kernel its registers.
template <class T>
struct __attribute__((packed, may_alias)) Unaligned {
  T value;
};

template <class T = F32>
INLINE T load(const void* from) {
  return static_cast<const Unaligned<T>*>(from)->value;
}

template <class T>
INLINE void store(void* to, T value) {
  static_cast<Unaligned<T>*>(to)->value = value;
}

}  // namespace selfright::SELFRIGHT_ISA
