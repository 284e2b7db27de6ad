/* fp32 arithmetic for AVX2. Each output is summed in one fixed order, whatever else is in the
 * batch, so a row's result never depends on its neighbours. Python checks shapes and dtypes. */
#include <immintrin.h>
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef __m256 vec;
typedef int64_t i64;
enum { F32, BF16, F16, INT8 };         /* how weights are stored */
enum { PANEL = 16, ROWS = 6 };         /* a tile of 6 x 16 sums fills the registers */
enum { PAGE = 16 };                    /* tokens in a page */
enum { RUN = 64 };                     /* products summed apart, for less rounding; they share an int8 scale */
enum { SMALL = 1 << 17 };              /* multiplications not worth waking a thread for */
static const int WIDTH[] = {4, 2, 2, 1};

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

/* A weight matrix as panels of 16 outputs: weights [panels, inputs, 16], scales [panels, runs, 16].
 * The number of panels is a multiple of 4. */
typedef struct {
  i64 kind, inputs, outputs;
  const char *weights;
  const float *scales, *bias;
} Matrix;

static __attribute__((noinline)) void store(const Matrix *m, float *y, i64 column, vec low, vec high) {
  if (m->bias) low += _mm256_loadu_ps(m->bias + column), high += _mm256_loadu_ps(m->bias + column + 8);
  if (column + PANEL <= m->outputs) {
    _mm256_storeu_ps(y + column, low), _mm256_storeu_ps(y + column + 8, high);
  } else {
    for (i64 j = 0; column + j < m->outputs; j++) y[column + j] = j < 8 ? low[j] : high[j - 8];
  }
}

/* `rows` rows of x times `panels` panels. Both are constants once inlined. `w` holds the panels
 * as `kind`; the lines at `ahead` are fetched meanwhile. */
INLINE void tile(int kind, int rows, int panels, const Matrix *m, const char *w, i64 panel,
                 const float *x, float *y, const char *ahead, i64 pace) {
  const i64 K = m->inputs, step = PANEL * WIDTH[kind], runs = (K + RUN - 1) / RUN;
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
      const float *scale = m->scales + (panel * runs + from / RUN) * PANEL;
      EACH totals[r][p][h] = _mm256_fmadd_ps(
          sums[r][p][h], _mm256_loadu_ps(scale + p * runs * PANEL + 8 * h) * 0x1p-24f, totals[r][p][h]);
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

/* Four panels. Few rows wait on memory and take several panels at once; many rows wait on
 * arithmetic, so a panel is widened once into `wide`. */
INLINE void strip(int kind, const Matrix *m, i64 first, i64 rows, const float *x, float *y, float *wide) {
  const i64 K = m->inputs, step = PANEL * WIDTH[kind], size = K * step, ahead = 32 * step;
  const char *w = m->weights + first * size;
  if (rows == 1) return tile(kind, 1, 4, m, w, first, x, y, w + ahead, step);
  for (i64 p = first; p < first + 4; p++, w += size) {
    if (rows == 2) {
      tile(kind, 2, 2, m, w, p, x, y, w + ahead, step), p++, w += size;
    } else if (rows <= ROWS) {
      tile_rows(kind, rows, m, w, p, x, y, w + 2 * ahead, step);
    } else {
      for (i64 k = 0; kind != F32 && k < K; k++) {
        vec low, high;
        widen(kind, w + k * step, &low, &high);
        _mm256_storeu_ps(wide + k * PANEL, low), _mm256_storeu_ps(wide + k * PANEL + 8, high);
      }
      const i64 tiles = (rows + ROWS - 1) / ROWS, pace = (step + tiles - 1) / tiles;
      for (i64 t = 0; t < tiles; t++) { /* of even height; each fetches a part of the next panel */
        const i64 r = t * rows / tiles, height = (t + 1) * rows / tiles - r;
        tile_wide(height, m, kind == F32 ? w : (const char *)wide, p, x + r * K,
                  y + r * m->outputs, w + size + t * K * pace, pace);
      }
    }
  }
}

/* y [rows, outputs] = x [rows, inputs] times the matrix. Returns 1 if memory ran out. */
int linear(const Matrix *m, const float *x, float *y, i64 rows) {
  const i64 K = m->inputs, strips = (m->outputs + 4 * PANEL - 1) / (4 * PANEL);
  const i64 most = MAX(8, 12288 / K) * ROWS; /* rows of x that stay in the L2 cache */
  const i64 blocks = (rows + most - 1) / most;
  int failed = 0;
#pragma omp parallel reduction(| : failed) if (rows * K * m->outputs > SMALL)
  {
    float *wide = rows > ROWS ? aligned_alloc(64, K * PANEL * sizeof(float)) : NULL;
    failed = rows > ROWS && !wide;
#pragma omp for schedule(guided) nowait
    for (i64 job = 0; job < blocks * strips; job++) {
      const i64 block = job / strips, r = block * rows / blocks;
      const i64 height = (block + 1) * rows / blocks - r, first = job % strips * 4;
#define CASE(kind) case kind: strip(kind, m, first, height, x + r * K, y + r * m->outputs, wide); break;
      if (!failed) switch (m->kind) { CASE(F32) CASE(BF16) CASE(F16) CASE(INT8) }
#undef CASE
    }
    free(wide);
  }
  return failed;
}

/* y [rows, size] = silu(gate) * up, where x [rows, 2 size] is gate beside up. 8 divides size. */
int silu_gate(const float *x, float *y, i64 rows, i64 size) {
#pragma omp parallel for if (rows > 4)
  for (i64 r = 0; r < rows; r++)
    for (i64 i = 0; i < size; i += 8) {
      vec gate = _mm256_loadu_ps(x + 2 * r * size + i), up = _mm256_loadu_ps(x + (2 * r + 1) * size + i);
      _mm256_storeu_ps(y + r * size + i, gate / (1.f + exp_lanes(-gate)) * up);
    }
  return 0;
}

/* y [rows, size] = x / rms(x) * weight. 8 divides size. */
int rms_norm(const float *x, const float *weight, float *y, i64 rows, i64 size, float epsilon) {
#pragma omp parallel for if (rows > 32)
  for (i64 r = 0; r < rows; r++) {
    const float *row = x + r * size;
    vec squares = _mm256_setzero_ps();
    for (i64 i = 0; i < size; i += 8) squares += _mm256_loadu_ps(row + i) * _mm256_loadu_ps(row + i);
    const float scale = 1.f / sqrtf(sum_lanes(squares) / size + epsilon);
    for (i64 i = 0; i < size; i++) y[r * size + i] = weight[i] * (row[i] * scale);
  }
  return 0;
}

/* y [heads, tokens, size] = x turned by its position: element i pairs with i + size / 2. */
int rotate(const float *x, i64 head, i64 token, const float *cos, const float *sin, float *y,
           i64 heads, i64 tokens, i64 size) {
  const i64 half = size / 2;
#pragma omp parallel for if (tokens > 32)
  for (i64 t = 0; t < tokens; t++)
    for (i64 h = 0; h < heads; h++) {
      const float *in = x + h * head + t * token, *c = cos + t * size, *s = sin + t * size;
      float *restrict out = y + (h * tokens + t) * size;
      for (i64 i = 0; i < half; i++) {
        out[i] = fmaf(in[i], c[i], -in[i + half] * s[i]);
        out[i + half] = fmaf(in[i + half], c[i + half], in[i] * s[i + half]);
      }
    }
  return 0;
}

/* One layer's cache: keys [pages, kv_heads, key_size, 16], values [pages, kv_heads, 16, value_size].
 * 16 divides value_size. A window or softcap of 0 is off. */
typedef struct {
  float *keys, *values;
  const float *sinks;
  i64 heads, kv_heads, key_size, value_size, window;
  float scale, softcap;
} Layer;

/* [heads, tokens, size] with any strides over heads and tokens. */
typedef struct {
  const float *data;
  i64 head, token;
} Heads;

/* Turn scores [from, to) into weights that sum to 1, and the rest of [first, last) into zeros. */
static void softmax(const Layer *l, float *s, i64 first, i64 from, i64 to, i64 last, float sink) {
  for (i64 i = from; l->softcap && i < to; i++) s[i] = l->softcap * tanhf(s[i] / l->softcap);
  for (i64 i = first; i < from; i++) s[i] = -INFINITY;
  for (i64 i = to; i < last; i++) s[i] = -INFINITY;
  vec tops = _mm256_set1_ps(sink), sums = _mm256_setzero_ps();
  for (i64 i = first; i < last; i += 8) tops = _mm256_max_ps(tops, _mm256_loadu_ps(s + i));
  float top = tops[0];
  for (int j = 1; j < 8; j++) top = MAX(top, tops[j]);
  for (i64 i = first; i < last; i += 8) {
    vec weight = exp_lanes(_mm256_loadu_ps(s + i) - top);
    _mm256_storeu_ps(s + i, weight), sums += weight;
  }
  const float share = 1.f / (sum_lanes(sums) + expf(sink - top));
  for (i64 i = first; i < last; i++) s[i] *= share;
}

/* sums[r] += a[r][k] * b[k * stride + 0..15] for k below count. */
INLINE void accumulate(int rows, vec sums[][2], const float *const *a, i64 offset, const float *b,
                       i64 stride, i64 count, const float *ahead) {
  for (i64 k = 0; k < count; k++) {
    vec low = _mm256_loadu_ps(b + k * stride), high = _mm256_loadu_ps(b + k * stride + 8);
    __builtin_prefetch(ahead + k * stride);
    UNROLL for (int r = 0; r < rows; r++) {
      vec value = _mm256_broadcast_ss(a[r] + offset + k);
      sums[r][0] = _mm256_fmadd_ps(value, low, sums[r][0]);
      sums[r][1] = _mm256_fmadd_ps(value, high, sums[r][1]);
    }
  }
}

/* `rows` (token, head) pairs that share a key head, from pair number `pair` of one sequence.
 * `q` and `out` start at its first new token, whose position is `base`. */
INLINE void attend_tile(int rows, const Layer *l, Heads q, float *out, i64 kv_head, i64 pair,
                        i64 base, const i64 *table, float *scores, i64 room) {
  const i64 group = l->heads / l->kv_heads, D = l->key_size, V = l->value_size;
  const i64 end = base + (pair + rows - 1) / group + 1, last = (end + PAGE - 1) / PAGE;
  const i64 first = l->window ? MAX(0, base + pair / group + 1 - l->window) / PAGE : 0;
  const float *queries[ROWS], *weights[ROWS];
  vec sums[ROWS][2];
#define TOKEN(r) ((pair + r) / group)
#define HEAD(r) (kv_head * group + (pair + r) % group)
#define BLOCK(pool, page, size) (pool + (table[MIN(page, last - 1)] * l->kv_heads + kv_head) * PAGE * size)
#define CLEAR UNROLL for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = _mm256_setzero_ps()
  for (int r = 0; r < rows; r++)
    queries[r] = q.data + HEAD(r) * q.head + TOKEN(r) * q.token, weights[r] = scores + r * room;
  for (i64 page = first; page < last; page++)
    for (i64 d = 0; d < D; d += 16) { /* short runs, since some models' scores are huge */
      CLEAR;
      accumulate(rows, sums, queries, d, BLOCK(l->keys, page, D) + d * PAGE, PAGE, MIN(16, D - d),
                 BLOCK(l->keys, page + 1, D) + d * PAGE);
      UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int h = 0; h < 2; h++) {
          float *to = scores + r * room + page * PAGE + 8 * h;
          _mm256_storeu_ps(to, sums[r][h] * l->scale + (d ? _mm256_loadu_ps(to) : _mm256_setzero_ps()));
        }
    }
  for (int r = 0; r < rows; r++) {
    const i64 to = base + TOKEN(r) + 1, from = l->window ? MAX(0, to - l->window) : 0;
    softmax(l, scores + r * room, first * PAGE, from, to, last * PAGE, l->sinks ? l->sinks[HEAD(r)] : -INFINITY);
  }
  for (i64 page = first; page < last; page++) /* slots past `end` hold garbage and are not read */
    for (i64 d = 0; d < V; d += 16) {
      float *to[ROWS];
      CLEAR;
      UNROLL for (int r = 0; r < rows; r++) {
        to[r] = scores + ROWS * room + r * V + d;
        if (page > first) sums[r][0] = _mm256_loadu_ps(to[r]), sums[r][1] = _mm256_loadu_ps(to[r] + 8);
      }
      accumulate(rows, sums, weights, page * PAGE, BLOCK(l->values, page, V) + d, V,
                 MIN(PAGE, end - page * PAGE), BLOCK(l->values, page + 1, V) + d);
      UNROLL for (int r = 0; r < rows; r++)
        _mm256_storeu_ps(to[r], sums[r][0]), _mm256_storeu_ps(to[r] + 8, sums[r][1]);
    }
  for (int r = 0; r < rows; r++)
    __builtin_memcpy(out + (TOKEN(r) * l->heads + HEAD(r)) * V, scores + ROWS * room + r * V, V * sizeof(float));
}

/* The arrays of attention.step.Step. */
typedef struct {
  const i64 *slots, *query_starts, *lengths, *table_starts, *tables;
  i64 sequences, tokens;
} Step;

/* Write the new keys and values to their slots, then attend: out is [tokens, heads, value_size].
 * Returns 1 if memory ran out. */
int attend(const Layer *l, const Step *s, const float *q, i64 q_head, i64 q_token, const float *k,
           i64 k_head, i64 k_token, const float *v, i64 v_head, i64 v_token, float *out) {
  const i64 D = l->key_size, V = l->value_size, group = l->heads / l->kv_heads;
  const i64 most_queries = s->tokens - s->sequences + 1;
  const i64 parts = MIN(16, (most_queries * group + ROWS - 1) / ROWS); /* to share a long prefill */
  i64 room = 0;                                                        /* for a row of scores */
  for (i64 i = 0; i < s->sequences; i++) room = MAX(room, (s->lengths[i] / PAGE + 1) * PAGE);
  int failed = 0;
#pragma omp parallel reduction(| : failed) if (s->tokens * room * l->heads * D > SMALL / 4)
  {
    float *scores = aligned_alloc(64, ROWS * (room + V) * sizeof(float));
    failed = !scores;
#pragma omp for collapse(2)
    for (i64 h = 0; h < l->kv_heads; h++)
      for (i64 t = 0; t < s->tokens; t++) {
        const i64 block = s->slots[t] / PAGE * l->kv_heads + h, slot = s->slots[t] % PAGE;
        for (i64 d = 0; d < D; d++) l->keys[(block * D + d) * PAGE + slot] = k[h * k_head + t * k_token + d];
        for (i64 d = 0; d < V; d++) l->values[(block * PAGE + slot) * V + d] = v[h * v_head + t * v_token + d];
      }
#pragma omp for collapse(3) schedule(dynamic) nowait
    for (i64 i = 0; i < s->sequences; i++)
      for (i64 h = 0; h < l->kv_heads; h++)
        for (i64 part = 0; part < parts; part++) {
          const i64 start = s->query_starts[i], count = s->query_starts[i + 1] - start;
          const Heads queries = {q + start * q_token, q_head, q_token};
          for (i64 pair = part * ROWS; !failed && pair < count * group; pair += parts * ROWS) {
#define CASE(n) case n: attend_tile(n, l, queries, out + start * l->heads * V, h, pair, \
                                    s->lengths[i] - count, s->tables + s->table_starts[i], scores, room); break;
            switch (count * group - pair) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) default: CASE(6) }
#undef CASE
          }
        }
    free(scores);
  }
  return failed;
}
