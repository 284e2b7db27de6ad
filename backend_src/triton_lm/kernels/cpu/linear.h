/* Matrix products, on weights at their stored width. */

enum { PANEL = 16 }; /* outputs whose weights lie together */
enum { RUN = 64 };   /* products summed apart, for less rounding; they share an int8 scale */

/* 16 weights as two vectors. bf16 is stored interleaved (0, 8, 1, 9, ...), to widen in one step.
 * int8 goes to the top byte of each lane, so it comes out 2^24 times too large. */
INLINE void widen(int kind, const char *w, vec *low, vec *high) {
  if (kind == F32) {
    *low = _mm256_loadu_ps((const float *)w), *high = _mm256_loadu_ps((const float *)w + 8);
  } else if (kind == BF16) {
    __m256i pairs = _mm256_loadu_si256((const __m256i *)w);
    *low = (vec)_mm256_slli_epi32(pairs, 16);
    *high = (vec)_mm256_blend_epi16(_mm256_setzero_si256(), pairs, 0xAA);
  } else if (kind == F16) {
    *low = _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)w));
    *high = _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)w + 1));
  } else {
    const __m256i bytes = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)w));
    const __m256i first = _mm256_setr_epi32(0x00808080, 0x01808080, 0x02808080, 0x03808080,
                                            0x04808080, 0x05808080, 0x06808080, 0x07808080);
    *low = _mm256_cvtepi32_ps(_mm256_shuffle_epi8(bytes, first));
    *high = _mm256_cvtepi32_ps(_mm256_shuffle_epi8(bytes, first | _mm256_set1_epi32(0x08000000)));
  }
}

/* A weight matrix as panels of 16 outputs: weights [panels, inputs, 16], scales [panels, groups, 16].
 * The number of panels is a multiple of 4. `groups` is the number of runs, or 1 if a single scale
 * serves all the weights of an output. */
typedef struct {
  i64 kind, inputs, outputs, groups;
  const char *weights;
  const float *scales, *bias;
} Matrix;

static __attribute__((noinline)) void store(const Matrix *m, float *y, i64 column, vec low, vec high) {
  if (column + PANEL <= m->outputs) {
    if (m->bias) low += _mm256_loadu_ps(m->bias + column), high += _mm256_loadu_ps(m->bias + column + 8);
    _mm256_storeu_ps(y + column, low), _mm256_storeu_ps(y + column + 8, high);
  } else {
    for (i64 j = 0; column + j < m->outputs; j++)
      y[column + j] = (j < 8 ? low[j] : high[j - 8]) + (m->bias ? m->bias[column + j] : 0);
  }
}

/* `rows` rows of x times `panels` panels. Both are constants once inlined. `w` holds the panels
 * as `kind`; the lines at `ahead` are fetched meanwhile. */
INLINE void tile(int kind, int rows, int panels, const Matrix *m, const char *w, i64 panel,
                 const float *x, float *y, const char *ahead, i64 pace) {
  const i64 K = m->inputs, step = PANEL * WIDTH[kind], groups = m->groups;
  vec totals[ROWS][4][2];
#define EACH UNROLL for (int r = 0; r < rows; r++) UNROLL for (int p = 0; p < panels; p++) \
  UNROLL for (int h = 0; h < 2; h++)
  EACH totals[r][p][h] = _mm256_setzero_ps();
  for (i64 from = 0; from < K; from += RUN) {
    vec sums[ROWS][4][2];
    EACH sums[r][p][h] = _mm256_setzero_ps();
    const i64 to = MIN(K, from + RUN);
    _Pragma("GCC unroll 2") for (i64 k = from; k < to; k++) {
      UNROLL for (int p = 0; p < panels; p++) {
        vec low, high;
        __builtin_prefetch(ahead + p * K * step + k * pace);
        widen(kind, w + (p * K + k) * step, &low, &high);
        UNROLL for (int r = 0; r < rows; r++) {
          vec value = _mm256_broadcast_ss(x + r * K + k);
          sums[r][p][0] = _mm256_fmadd_ps(value, low, sums[r][p][0]);
          sums[r][p][1] = _mm256_fmadd_ps(value, high, sums[r][p][1]);
        }
      }
    }
    if (m->scales) {
      const float *scale = m->scales + (panel * groups + MIN(from / RUN, groups - 1)) * PANEL;
      EACH totals[r][p][h] = _mm256_fmadd_ps(
          sums[r][p][h], _mm256_loadu_ps(scale + p * groups * PANEL + 8 * h) * 0x1p-24f, totals[r][p][h]);
    } else {
      EACH totals[r][p][h] += sums[r][p][h];
    }
    __asm__("" : "+m"(totals)); /* keep them in memory: `sums` needs the registers */
  }
#undef EACH
  for (int r = 0; r < rows; r++)
    for (int p = 0; p < panels; p++)
      store(m, y + r * m->outputs, (panel + p) * PANEL, totals[r][p][0], totals[r][p][1]);
}

INLINE void tile_rows(int kind, i64 rows, const Matrix *m, const char *w, i64 panel, const float *x,
                      float *y, const char *ahead, i64 pace) {
#define CASE(n) case n: tile(kind, n, 1, m, w, panel, x, y, ahead, pace); break;
  switch (rows) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) default: CASE(6) }
#undef CASE
}

static __attribute__((noinline)) void tile_wide(i64 rows, const Matrix *m, const char *w, i64 panel,
                                                const float *x, float *y, const char *ahead, i64 pace) {
  tile_rows(F32, rows, m, w, panel, x, y, ahead, pace);
}

/* How many panels a strip has. Few rows wait on memory, and read several panels at once. */
INLINE i64 strip_width(i64 rows) { return rows == 1 ? 4 : rows == 2 ? 2 : 1; }

/* The strip that starts at panel `p`. Many rows wait on arithmetic, so they widen it once into `wide`. */
INLINE void strip(int kind, const Matrix *m, i64 p, i64 rows, const float *x, float *y, float *wide) {
  const i64 K = m->inputs, step = PANEL * WIDTH[kind], size = K * step, ahead = 32 * step;
  const char *w = m->weights + p * size;
  if (rows == 1) return tile(kind, 1, 4, m, w, p, x, y, w + ahead, step);
  if (rows == 2) return tile(kind, 2, 2, m, w, p, x, y, w + ahead, step);
  if (rows <= ROWS) return tile_rows(kind, rows, m, w, p, x, y, w + 2 * ahead, step);
  for (i64 k = 0; kind != F32 && k < K; k++) {
    vec low, high;
    widen(kind, w + k * step, &low, &high);
    _mm256_storeu_ps(wide + k * PANEL, low), _mm256_storeu_ps(wide + k * PANEL + 8, high);
  }
  const i64 tiles = (rows + ROWS - 1) / ROWS, pace = (step + tiles - 1) / tiles;
  for (i64 t = 0; t < tiles; t++) { /* of even height; each fetches a part of the next panel */
    const i64 r = t * rows / tiles, height = (t + 1) * rows / tiles - r;
    tile_wide(height, m, kind == F32 ? w : (const char *)wide, p, x + r * K, y + r * m->outputs,
              w + size + t * K * pace, pace);
  }
}

/* y [rows, outputs] = x [rows, inputs] times the matrix, plus bias [outputs] unless that is NULL.
 * Returns 1 if memory ran out. */
KERNEL int linear(Matrix *m, const float *bias, const float *x, float *y, i64 rows) {
  if (m->bias != bias) m->bias = bias; /* every thread reads this line of memory, so write it rarely */
  const i64 K = m->inputs, width = strip_width(rows), strips = (m->outputs - 1) / (width * PANEL) + 1;
  const i64 most = MAX(8, 12288 / K) * ROWS;   /* rows of x that stay in the L2 cache */
  const i64 bands = (rows + most - 1) / most; /* if several, each has over ROWS rows */
  int failed = 0;
#pragma omp parallel reduction(| : failed) if (rows * K * m->outputs > SMALL)
  {
    float *wide = rows > ROWS ? aligned_alloc(64, K * PANEL * sizeof(float)) : NULL;
    failed = rows > ROWS && !wide;
#pragma omp for schedule(guided) nowait
    for (i64 job = 0; job < bands * strips; job++) {
      const i64 band = job / strips, r = band * rows / bands;
      const i64 height = (band + 1) * rows / bands - r, first = job % strips * width;
#define CASE(kind) case kind: strip(kind, m, first, height, x + r * K, y + r * m->outputs, wide); break;
      if (!failed) switch (m->kind) { CASE(F32) CASE(BF16) CASE(F16) CASE(INT8) }
#undef CASE
    }
    free(wide);
  }
  return failed;
}
