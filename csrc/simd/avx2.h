// AVX2 with FMA and F16C, and optionally AVX-VNNI. See types.h for the contract.
#pragma once

#define SELFRIGHT_VECTOR_BYTES 32
#include "simd/types.h"
#include "simd/x86_intrinsics.h"

namespace selfright::SELFRIGHT_ISA {

constexpr int kTileRows = 6;
constexpr int kTileVectors = 2;
constexpr int kByteShift = 0;

INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
INLINE F32 load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE void store_halves(void* to, F32 x) {
  store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
INLINE I32 widen_bytes(const void* from) {
  return I32(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}
INLINE void store_bytes(void* to, I32 x) {
  const U32 packed = U32(_mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0C080400)));
  store(to, packed[0]);
  store(static_cast<std::byte*>(to) + 4, packed[4]);
}
// The float form is a plain load; on Zen the integer one takes an arithmetic pipe too.
INLINE I32 repeat_word(const void* from) { return I32(_mm256_set1_ps(load<float>(from))); }
INLINE bool any(I32 mask) { return _mm256_movemask_ps(F32(mask)) != 0; }

INLINE U8 look_up(U8 table, U8 index) {
  return U8(_mm256_shuffle_epi8(__m256i(table), __m256i(index)));
}
INLINE U8 zip_low(U8 a, U8 b) { return U8(_mm256_unpacklo_epi8(__m256i(a), __m256i(b))); }
INLINE U8 zip_high(U8 a, U8 b) { return U8(_mm256_unpackhi_epi8(__m256i(a), __m256i(b))); }
INLINE U8 unzip_low(U16 a, U16 b) {
  return U8(_mm256_packus_epi16(__m256i(a & 0xFF), __m256i(b & 0xFF)));
}

#define SELFRIGHT_PAIR_DOTS
#ifdef SELFRIGHT_VNNI
INLINE I32 dot_pairs(I32 sum, U8 weights, I32 x) {
  return I32(_mm256_dpwssd_avx_epi32(__m256i(sum), __m256i(weights), __m256i(x)));
}
INLINE I32 dot_bytes(I32 sum, U8 weights, I32 x) {
  return I32(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(weights), __m256i(x)));
}
#else
INLINE I32 dot_pairs(I32 sum, U8 weights, I32 x) {
  // In place: GCC would move a full tile's sums from register to register, and spill some.
  __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(__m256i(weights), __m256i(x))));
  return sum;
}
#define SELFRIGHT_PAIRED_BYTES
INLINE U16 multiply_pairs(U8 weights, I32 x) {
  return U16(_mm256_maddubs_epi16(__m256i(weights), __m256i(x)));
}
INLINE U16 add_in_place(U16 sum, U16 pairs) {
  __asm__ volatile("vpaddw %1, %0, %0" : "+x"(sum) : "x"(pairs));
  return sum;
}
INLINE I32 add_pairs(U16 pairs) {
  return I32(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
}
INLINE I32 dot_bytes(I32 sum, U8 weights, I32 x) {
  return sum + add_pairs(multiply_pairs(weights, x));
}
#endif

}  // namespace selfright::SELFRIGHT_ISA
