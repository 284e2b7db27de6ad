/* fp32 arithmetic for AVX2. Each output is summed in one fixed order, whatever else is in the
 * batch, so a row's result never depends on its neighbours. Python checks shapes and dtypes. */
#include <immintrin.h>
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>

#define INLINE static inline __attribute__((always_inline))
#define KERNEL static __attribute__((noinline)) /* reached through `play` */
#define UNROLL _Pragma("GCC unroll 8")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef __m256 vec;
typedef int64_t i64;
enum { ROWS = 6 };        /* a tile of 6 x 16 sums fills the registers */
enum { SMALL = 1 << 17 }; /* multiplications not worth waking a thread for */

enum { F32, BF16, F16, INT8 };           /* how weights, keys and values are stored */
static const int WIDTH[] = {4, 2, 2, 1}; /* the bytes of each */

INLINE float sum_lanes(vec v) { return ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7])); }

/* e^x = 2^n * p(x - n ln 2), to about one ulp; 0 below -87. NaN stays NaN. */
INLINE vec exp_lanes(vec x) {
  vec live = _mm256_cmp_ps(x, _mm256_set1_ps(-87.f), _CMP_NLT_UQ);
  x = _mm256_min_ps(_mm256_set1_ps(88.f), x);
  vec n = _mm256_round_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
  vec p = r * (1.f / 5040) + 1.f / 720;
  p = (((((p * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + .5f) * r + 1.f) * r + 1.f;
  __m256i power = _mm256_add_epi32(_mm256_cvtps_epi32(n), _mm256_set1_epi32(127));
  return _mm256_and_ps(live, p * (vec)_mm256_slli_epi32(power, 23));
}

#include "attention.h"
#include "linear.h"

/* y [size] = a + b. */
KERNEL void add(const float *a, const float *b, float *y, i64 size) {
#pragma omp simd
  for (i64 i = 0; i < size; i++) y[i] = a[i] + b[i];
}

/* y [rows, size] = silu(gate) * up, where x [rows, 2 size] is gate beside up. 8 divides size. */
KERNEL void silu_gate(const float *x, float *y, i64 rows, i64 size) {
#pragma omp parallel for if (rows > 4)
  for (i64 r = 0; r < rows; r++)
    for (i64 i = 0; i < size; i += 8) {
      vec gate = _mm256_loadu_ps(x + 2 * r * size + i), up = _mm256_loadu_ps(x + (2 * r + 1) * size + i);
      _mm256_storeu_ps(y + r * size + i, gate / (1.f + exp_lanes(-gate)) * up);
    }
}

/* y [rows, size] = x / rms(x) * weight. 8 divides size. */
KERNEL void rms_norm(const float *x, const float *weight, float *y, i64 rows, i64 size, float epsilon) {
#pragma omp parallel for if (rows > 32)
  for (i64 r = 0; r < rows; r++) {
    const float *row = x + r * size;
    vec squares = _mm256_setzero_ps();
    for (i64 i = 0; i < size; i += 8) squares += _mm256_loadu_ps(row + i) * _mm256_loadu_ps(row + i);
    const float scale = 1.f / sqrtf(sum_lanes(squares) / size + epsilon);
    for (i64 i = 0; i < size; i++) y[r * size + i] = weight[i] * (row[i] * scale);
  }
}

/* y [heads, tokens, size] = x turned by its position: element i pairs with i + size / 2. */
KERNEL void rotate(const float *x, i64 head, i64 token, const float *cos, const float *sin, float *y,
                   i64 heads, i64 tokens, i64 size) {
  const i64 half = size / 2;
#pragma omp parallel for if (tokens > 32)
  for (i64 t = 0; t < tokens; t++)
    for (i64 h = 0; h < heads; h++) {
      const float *in = x + h * head + t * token, *c = cos + t * size, *s = sin + t * size;
      float *out = y + (h * tokens + t) * size;
#pragma omp simd
      for (i64 i = 0; i < half; i++) {
        out[i] = fmaf(in[i], c[i], -in[i + half] * s[i]);
        out[i + half] = fmaf(in[i + half], c[i + half], in[i] * s[i + half]);
      }
    }
}

/* A call as library.py packs it: the kernel's number, then its arguments. */
enum { LINEAR, ADD, SILU_GATE, RMS_NORM, ROTATE, ATTEND };
typedef struct {
  i64 kernel;
  union { i64 i; double f; void *p; } a[12];
} Call;

/* Makes the calls in order. Returns 1 if memory ran out. */
int play(const Call *c, i64 count) {
#define P(n) c->a[n].p
#define I(n) c->a[n].i
#define HEADS(n) (Heads){P(n), I(n + 1), I(n + 2)}
  int failed = 0;
  for (; count-- && !failed; c++) switch (c->kernel) {
    case LINEAR: failed = linear(P(0), P(1), P(2), P(3), I(4)); break;
    case ADD: add(P(0), P(1), P(2), I(3)); break;
    case SILU_GATE: silu_gate(P(0), P(1), I(2), I(3)); break;
    case RMS_NORM: rms_norm(P(0), P(1), P(2), I(3), I(4), c->a[5].f); break;
    case ROTATE: rotate(P(0), I(1), I(2), P(3), P(4), P(5), I(6), I(7), I(8)); break;
    case ATTEND: failed = attend(P(0), P(1), HEADS(2), HEADS(5), HEADS(8), P(11)); break;
  }
  return failed;
}
