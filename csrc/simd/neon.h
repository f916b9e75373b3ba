// 64-bit Arm with the dot product extension. See types.h for the contract.
#pragma once

#include <arm_neon.h>

#define SELFRIGHT_VECTOR_BYTES 16
#include "simd/types.h"

namespace selfright::SELFRIGHT_ISA {

constexpr int kTileRows = 5;
constexpr int kTileVectors = 4;
constexpr int kByteShift = 128;

INLINE F32 fma(F32 a, F32 b, F32 c) {
  return F32(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}
INLINE F32 load_halves(const void* from) { return F32(vcvt_f32_f16(load<float16x4_t>(from))); }
INLINE void store_halves(void* to, F32 x) { store(to, vcvt_f16_f32(float32x4_t(x))); }
INLINE I32 widen_bytes(const void* from) {
  const int8x8_t bytes = vreinterpret_s8_s32(vdup_n_s32(load<int32_t>(from)));
  return I32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
}
INLINE void store_bytes(void* to, I32 x) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  store(to, __builtin_convertvector(x, Bytes));
}
INLINE I32 repeat_word(const void* from) { return I32{} + load<int32_t>(from); }
INLINE bool any(I32 mask) { return vmaxvq_u32(uint32x4_t(mask)) != 0; }

INLINE U8 look_up(U8 table, U8 index) {
  return U8(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(index)));
}
INLINE U8 zip_low(U8 a, U8 b) { return U8(vzip1q_u8(uint8x16_t(a), uint8x16_t(b))); }
INLINE U8 zip_high(U8 a, U8 b) { return U8(vzip2q_u8(uint8x16_t(a), uint8x16_t(b))); }
INLINE U8 unzip_low(U16 a, U16 b) { return U8(vuzp1q_u8(uint8x16_t(a), uint8x16_t(b))); }

INLINE I32 dot_bytes(I32 sum, U8 weights, I32 x) {
  return I32(vdotq_s32(int32x4_t(sum), int8x16_t(weights), int8x16_t(x)));
}

}  // namespace selfright::SELFRIGHT_ISA
