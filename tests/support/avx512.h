/* The AVX-512 instructions that the CPU kernels use, for a CPU that has only AVX2. gcc gets this file
 * before the kernels' source. Most run as two halves; the others follow Intel's pseudocode. */
#include <immintrin.h>
#include <stdint.h>

typedef union {
  __m512 ps;
  __m512i si;
  __m256 ps_half[2];
  __m256i si_half[2];
  uint32_t bits[16];
} Wide;

#define FLOATS(op, ...) (Wide){.ps_half = {op(0, __VA_ARGS__), op(1, __VA_ARGS__)}}.ps
#define INTS(op, ...) (Wide){.si_half = {op(0, __VA_ARGS__), op(1, __VA_ARGS__)}}.si
#define PS(i, a) (Wide){.ps = a}.ps_half[i]
#define SI(i, a) (Wide){.si = a}.si_half[i]
#define SCALAR(i, op, a) op(a)
#define WIDEN(i, op, a) op(_mm256_extracti128_si256(a, i))
#define PS1(i, op, a) op(PS(i, a))
#define PS2(i, op, a, b) op(PS(i, a), PS(i, b))
#define PS3(i, op, a, b, c) op(PS(i, a), PS(i, b), PS(i, c))
#define SI2(i, op, a, b) op(SI(i, a), SI(i, b))

static __m512 set1_ps(float a) { return FLOATS(SCALAR, _mm256_set1_ps, a); }
static __m512i set1_epi32(int a) { return INTS(SCALAR, _mm256_set1_epi32, a); }
static __m512 fmadd_ps(__m512 a, __m512 b, __m512 c) { return FLOATS(PS3, _mm256_fmadd_ps, a, b, c); }
static __m512 min_ps(__m512 a, __m512 b) { return FLOATS(PS2, _mm256_min_ps, a, b); }
static __m512 max_ps(__m512 a, __m512 b) { return FLOATS(PS2, _mm256_max_ps, a, b); }
static __m512i cvtps_epi32(__m512 a) { return INTS(PS1, _mm256_cvtps_epi32, a); }
static __m256i cvtps_ph(__m512 a, int rounding) {
  return _mm256_set_m128i(_mm256_cvtps_ph(PS(1, a), 0), _mm256_cvtps_ph(PS(0, a), 0));
}
static __m512 cvtph_ps(__m256i a) { return FLOATS(WIDEN, _mm256_cvtph_ps, a); }
static __m512i cvtepu16_epi32(__m256i a) { return INTS(WIDEN, _mm256_cvtepu16_epi32, a); }
static __m512i cvtepi8_epi16(__m256i a) { return INTS(WIDEN, _mm256_cvtepi8_epi16, a); }
static __m512i madd_epi16(__m512i a, __m512i b) { return INTS(SI2, _mm256_madd_epi16, a, b); }
#define IN_HALVES(name) static __m512i name(__m512i a, __m512i b) { return INTS(SI2, _mm256_##name, a, b); }
IN_HALVES(mulhrs_epi16)
IN_HALVES(shuffle_epi8)
IN_HALVES(min_epi8)
IN_HALVES(unpacklo_epi8)
IN_HALVES(unpackhi_epi8)
IN_HALVES(unpacklo_epi16)
IN_HALVES(unpackhi_epi16)
static __m512i dpwssd_epi32(__m512i sums, __m512i a, __m512i b) {
  const __m512i products = madd_epi16(a, b);
  return INTS(SI2, _mm256_add_epi32, sums, products);
}

static __m512 dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  sums = fmadd_ps((__m512)((__v16su)a & 0xFFFF0000), (__m512)((__v16su)b & 0xFFFF0000), sums);
  return fmadd_ps((__m512)((__v16su)a << 16), (__m512)((__v16su)b << 16), sums);
}

static __m512i castsi256_si512(__m256i a) { return (Wide){.si_half = {a}}.si; }
static __m512i permutex2var_epi16(__m512i a, __m512i order, __m512i b) {
  return (__m512i)__builtin_shuffle((__v32hi)a, (__v32hi)b, (__v32hi)order);
}

static __m256i cvtneps_pbh(__m512 a) {
  __v16hu rounded;
  for (int i = 0; i < 16; i++) {
    const uint32_t bits = (Wide){.ps = a}.bits[i];
    rounded[i] = a[i] != a[i] ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
  return (__m256i)rounded;
}

#define _mm512_set1_ps set1_ps
#define _mm512_set1_epi32 set1_epi32
#define _mm512_fmadd_ps fmadd_ps
#define _mm512_min_ps min_ps
#define _mm512_max_ps max_ps
#define _mm512_cvtps_epi32 cvtps_epi32
#define _mm512_cvtps_ph cvtps_ph
#define _mm512_cvtph_ps cvtph_ps
#define _mm512_cvtepu16_epi32 cvtepu16_epi32
#define _mm512_cvtepi8_epi16 cvtepi8_epi16
#define _mm512_madd_epi16 madd_epi16
#define _mm512_mulhrs_epi16 mulhrs_epi16
#define _mm512_shuffle_epi8 shuffle_epi8
#define _mm512_min_epi8 min_epi8
#define _mm512_unpacklo_epi8 unpacklo_epi8
#define _mm512_unpackhi_epi8 unpackhi_epi8
#define _mm512_unpacklo_epi16 unpacklo_epi16
#define _mm512_unpackhi_epi16 unpackhi_epi16
#define _mm512_dpwssd_epi32 dpwssd_epi32
#define _mm512_castsi256_si512 castsi256_si512
#define _mm512_permutex2var_epi16 permutex2var_epi16
#define _mm512_dpbf16_ps dpbf16_ps
#define _mm512_cvtneps_pbh cvtneps_pbh

/* Only now, so that immintrin.h saw the real CPU. */
#define __AVX512F__ 1
#ifdef WITH_VNNI
#define __AVX512VNNI__ 1
#endif
#ifdef WITH_BF16
#define __AVX512BF16__ 1
#endif
