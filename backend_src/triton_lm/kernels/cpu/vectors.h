/* Everything that differs between instruction sets. The compiler's flags select one. */
#include <immintrin.h>

#ifdef __AVX512F__
enum { LANES = 16, ROWS = 8 }; /* floats in a vector; rows in a tile, which has two vectors for each */
enum { LOCALITY = 2, AHEAD = 8192 }; /* which cache a prefetch fills (here L2), and its lead in bytes */
#define OP(name) _mm512_##name
typedef __m512i whole_bits;
typedef __m256i half_bits;
#else
enum { LANES = 8, ROWS = 6 }; /* the 12 sums leave 4 of the 16 registers for the operands */
enum { LOCALITY = 3, AHEAD = 2048 };
#define OP(name) _mm256_##name
typedef __m256i whole_bits;
typedef __m128i half_bits;
#endif

/* These may point at any memory, at any address. */
#define VECTOR(bytes) __attribute__((vector_size(bytes), aligned(1), may_alias))
typedef float floats VECTOR(4 * LANES);
typedef int32_t ints VECTOR(4 * LANES);
typedef int16_t shorts VECTOR(2 * LANES);
typedef int16_t pairs VECTOR(4 * LANES); /* two numbers in each lane */
typedef int8_t chars VECTOR(4 * LANES);
typedef float eight VECTOR(32);
typedef int32_t word __attribute__((may_alias));

INLINE floats load(const void *from) { return *(const floats *)from; }
INLINE floats load_some(const float *from, i64 count) { /* zeros follow the first `count` */
  floats some = {0};
  return count >= LANES ? load(from) : load(memcpy(&some, from, count * sizeof(float)));
}
INLINE void store(void *to, floats v) { *(floats *)to = v; }
INLINE floats splat(float x) { return OP(set1_ps)(x); }
INLINE floats splat_bits(const void *from) { return (floats)OP(set1_epi32)(*(const word *)from); }
INLINE floats multiply_add(floats a, floats b, floats c) { return OP(fmadd_ps)(a, b, c); }
/* Both give `b` if either is NaN. */
INLINE floats smaller(floats a, floats b) { return OP(min_ps)(a, b); }
INLINE floats larger(floats a, floats b) { return OP(max_ps)(a, b); }
INLINE ints round_to_ints(floats v) { return (ints)OP(cvtps_epi32)(v); }
INLINE shorts round_to_f16(floats v) { return (shorts)OP(cvtps_ph)(v, _MM_FROUND_TO_NEAREST_INT); }
INLINE ints lane_numbers(void) { return *(const ints *)(const int32_t[]){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}; }
INLINE floats to_floats(ints v) { return __builtin_convertvector(v, floats); }

/* Each reads half a vector, and gives numbers of twice the width. */
INLINE half_bits load_half(const void *from) { return (half_bits) * (const shorts *)from; }
INLINE floats widen_f16(const void *from) { return OP(cvtph_ps)(load_half(from)); }
INLINE floats widen_bf16(const void *from) { return (floats)((ints)OP(cvtepu16_epi32)(load_half(from)) << 16); }
INLINE floats widen_int8(const void *from) { return (floats)OP(cvtepi8_epi16)(load_half(from)); }

/* Each lane of `a` and `b` holds two 16-bit numbers. Adds both products to the lane of `sums`. */
INLINE ints dot_int16(floats a, floats b, ints sums) {
#ifdef __AVX512VNNI__
  return (ints)_mm512_dpwssd_epi32((whole_bits)sums, (whole_bits)a, (whole_bits)b);
#elif defined __AVX512F__
  return sums + (ints)_mm512_madd_epi16((whole_bits)a, (whole_bits)b);
#else /* From intrinsics, gcc regroups the additions and runs out of registers. */
  ints products;
  __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(a), "x"(b));
  return sums;
#endif
}

/* a * b / 32768, rounded. */
INLINE pairs scaled(pairs a, pairs b) { return (pairs)OP(mulhrs_epi16)((whole_bits)a, (whole_bits)b); }

/* These work within each 16 bytes. `half` chooses the first eight of those, or the last. */
INLINE chars look_up(chars table, chars index) { return (chars)OP(shuffle_epi8)((whole_bits)table, (whole_bits)index); }
INLINE pairs join_bytes(int half, chars low, chars high) {
  return (pairs)(half ? OP(unpackhi_epi8)((whole_bits)low, (whole_bits)high)
                      : OP(unpacklo_epi8)((whole_bits)low, (whole_bits)high));
}
INLINE pairs twice_each(int half, pairs v) {
  return (pairs)(half ? OP(unpackhi_epi16)((whole_bits)v, (whole_bits)v) : OP(unpacklo_epi16)((whole_bits)v, (whole_bits)v));
}
INLINE chars smaller_bytes(chars a, chars b) { return (chars)OP(min_epi8)((whole_bits)a, (whole_bits)b); }

#ifdef __AVX512BF16__
enum { HAS_BF16 = 1 };
INLINE floats dot_bf16(floats a, floats b, floats sums) { return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b); }
INLINE shorts round_to_bf16(floats v) { return (shorts)_mm512_cvtneps_pbh(v); }
INLINE floats pair_up(half_bits a, half_bits b) { /* each lane gets a number of `a`, and then one of `b` */
  const ints order = (ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (32 << 16);
  return (floats)_mm512_permutex2var_epi16(_mm512_castsi256_si512(a), (whole_bits)order, _mm512_castsi256_si512(b));
}
#else
enum { HAS_BF16 = 0 };
INLINE floats dot_bf16(floats a, floats b, floats sums) { __builtin_trap(); }
INLINE shorts round_to_bf16(floats v) { /* a NaN must not round to something else */
  const ints is_nan = v != v, bits = (ints)v & ~is_nan;
  return __builtin_convertvector((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 | (is_nan & 0x7FC0), shorts);
}
INLINE floats pair_up(half_bits a, half_bits b) { __builtin_trap(); }
#endif

/* Sums are kept in eight lanes everywhere, so that every instruction set adds in the same order. */
INLINE eight add_lanes(eight sums, floats v) {
  for (int i = 0; i < LANES / 8; i++) sums += ((const eight *)&v)[i];
  return sums;
}

INLINE float largest_lane(floats v) {
#ifdef __AVX512F__
  return _mm512_reduce_max_ps(v);
#else
  return MAX(MAX(MAX(v[0], v[1]), MAX(v[2], v[3])), MAX(MAX(v[4], v[5]), MAX(v[6], v[7])));
#endif
}

INLINE float total(eight v) { return ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7])); }
