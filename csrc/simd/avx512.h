// AVX-512 (F, BW, DQ, VL), and optionally its VNNI and bfloat16 parts. See types.h.
#pragma once

#define SELFRIGHT_VECTOR_BYTES 64
#include "simd/types.h"
#include "simd/x86_intrinsics.h"

namespace selfright::SELFRIGHT_ISA {

// Sixteen accumulators fill both FMA pipes; more rows would run out of address registers.
constexpr int kTileRows = 8;
constexpr int kTileVectors = 2;
constexpr int kByteShift = 0;

INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
INLINE F32 load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE void store_halves(void* to, F32 x) {
  store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
INLINE I32 widen_bytes(const void* from) { return I32(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
INLINE void store_bytes(void* to, I32 x) {
  store(to, _mm512_cvtepi32_epi8(__m512i(x)));  // GCC 12 converts a vector one lane at a time
}
INLINE I32 repeat_word(const void* from) { return I32{} + load<int32_t>(from); }
INLINE bool any(I32 mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)) != 0; }

INLINE U8 look_up(U8 table, U8 index) {
  return U8(_mm512_shuffle_epi8(__m512i(table), __m512i(index)));
}
INLINE U8 zip_low(U8 a, U8 b) { return U8(_mm512_unpacklo_epi8(__m512i(a), __m512i(b))); }
INLINE U8 zip_high(U8 a, U8 b) { return U8(_mm512_unpackhi_epi8(__m512i(a), __m512i(b))); }
INLINE U8 unzip_low(U16 a, U16 b) {
  return U8(_mm512_packus_epi16(__m512i(a & 0xFF), __m512i(b & 0xFF)));
}

#ifdef SELFRIGHT_VNNI
#define SELFRIGHT_PAIR_DOTS
INLINE I32 dot_pairs(I32 sum, U8 weights, I32 x) {
  return I32(_mm512_dpwssd_epi32(__m512i(sum), __m512i(weights), __m512i(x)));
}
INLINE I32 dot_bytes(I32 sum, U8 weights, I32 x) {
  return I32(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(x)));
}
#else
#define SELFRIGHT_PAIRED_BYTES
INLINE U16 multiply_pairs(U8 weights, I32 x) {
  return U16(_mm512_maddubs_epi16(__m512i(weights), __m512i(x)));
}
INLINE U16 add_in_place(U16 sum, U16 pairs) { return sum + pairs; }
INLINE I32 add_pairs(U16 pairs) {
  return I32(_mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi16(1)));
}
INLINE I32 dot_bytes(I32 sum, U8 weights, I32 x) {
  return sum + add_pairs(multiply_pairs(weights, x));
}
#endif

#ifdef SELFRIGHT_BFLOAT16_DOTS
#define SELFRIGHT_SPARE_ADDERS  // only AMD's CPUs choose this build unasked
INLINE F32 dot_bfloat16(F32 sum, U32 a, U32 b) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}
INLINE void store_bfloat16(void* to, F32 x) { store(to, __m256i(_mm512_cvtneps_pbh(x))); }
#endif

}  // namespace selfright::SELFRIGHT_ISA
