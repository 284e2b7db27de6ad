/* Attention in which every query sees every key, as in a vision tower or an encoder. It has no cache.
 *
 * Each of PANEL queries has a lane, so the softmax never works across lanes. The keys come a stretch at a
 * time, and what has been summed so far shrinks whenever a larger score turns up. As in tile.h, a step
 * multiplies one word: a float, or for the kind BF16_PAIRS two numbers. */

enum { STRETCH = 96 }; /* keys whose scores stay in the L1 cache; ROWS divides it */

typedef struct {
  Heads q, k, v;
  float *out; /* [queries, heads, size], with queries `out_stride` apart */
  i64 out_stride, heads, queries, keys, size, allows_bf16;
  float scale;
} FullAttention;

typedef floats Lanes[2]; /* one word for each of PANEL queries */

INLINE i64 per_word(int kind) { return 1 + is_paired(kind); }
INLINE i64 round_up(i64 n, i64 unit) { return (n + unit - 1) / unit * unit; }

INLINE floats as_words(int kind, floats first, floats second) {
  return kind == F32 ? first : pair_up((half_bits)round_to_bf16(first), (half_bits)round_to_bf16(second));
}

/* A part of a key or a value. Past the last one, there are zeros. */
INLINE floats part_of_token(const FullAttention *a, Heads x, i64 head, i64 token, i64 d) {
  return token < a->keys ? load_some(x.data + head * x.head + token * x.token + d, a->size - d) : splat(0);
}

/* One head's keys as words [count, width / per_word], and its values as [count / per_word, width]. */
INLINE void pack_head(int kind, const FullAttention *a, i64 head, i64 count, i64 width, word *keys, word *values) {
  for (i64 t = 0; t < count; t++)
    for (i64 d = 0; d < width; d += LANES) {
      const i64 at = t * width + d;
      const floats key = part_of_token(a, a->k, head, t, d);
      if (kind == F32) store(keys + at, key);
      else *(shorts *)(keys + at / 2) = round_to_bf16(key);
      if (t % per_word(kind)) continue;
      const floats value = as_words(kind, part_of_token(a, a->v, head, t, d), part_of_token(a, a->v, head, t + 1, d));
      store(values + t / per_word(kind) * width + d, value);
    }
}

#define HALVES UNROLL for (int h = 0; h < 2; h++)
#define EACH UNROLL for (int r = 0; r < ROWS; r++) HALVES

/* sums[r] += x[r * row_stride + i * step_stride] * y[i], for each i below `steps`. */
INLINE void add_steps(int kind, Lanes *sums, const word *x, i64 row_stride, i64 step_stride, Lanes *y, i64 steps) {
  NO_UNROLL for (i64 i = 0; i < steps; i++, x += step_stride) EACH {
    const floats value = splat_bits(x + r * row_stride);
    sums[r][h] = kind == F32 ? multiply_add(value, y[i][h], sums[r][h]) : dot_bf16(value, y[i][h], sums[r][h]);
  }
}

/* Up to PANEL queries of one head, from number `first` on. */
INLINE void attend_panel(int kind, const FullAttention *a, i64 head, i64 first, i64 width, const word *keys,
                         const word *values) {
  const i64 count = MIN(PANEL, a->queries - first), per = per_word(kind), steps = round_up(a->size, per) / per;
  _Alignas(64) Lanes queries[width], so_far[width + ROWS], scores[STRETCH];
  Lanes sums[ROWS], top = {splat(-INFINITY), splat(-INFINITY)}, weight_sum = {0};
  memset(queries, 0, sizeof queries);
  memset(so_far, 0, sizeof so_far);
  for (i64 i = 0; i < count; i++)
    for (i64 d = 0; d < a->size; d++)
      ((float *)queries[d])[i] = a->q.data[head * a->q.head + (first + i) * a->q.token + d];
  for (i64 i = 0; i < steps; i++) HALVES queries[i][h] = as_words(kind, queries[i * per][h], queries[i * per + per - 1][h]);

  for (i64 from = 0; from < a->keys; from += STRETCH) {
    const i64 length = MIN(STRETCH, a->keys - from);
    Lanes shrink;
    for (i64 t = 0; t < length; t += ROWS) {
      EACH sums[r][h] = splat(0);
      add_steps(kind, sums, keys + (from + t) * width / per, width / per, 1, queries, steps);
      EACH scores[t + r][h] = sums[r][h] * a->scale;
    }
    if (length % 2) HALVES scores[length][h] = splat(-INFINITY); /* it completes the last pair */
    Lanes new_top = {top[0], top[1]};
    for (i64 t = 0; t < length; t += 2) HALVES new_top[h] = larger(new_top[h], larger(scores[t][h], scores[t + 1][h]));
    HALVES {
      shrink[h] = exponential(top[h] - new_top[h]);
      top[h] = new_top[h];
      weight_sum[h] *= shrink[h];
    }
    for (i64 t = 0; t < length; t += 2) HALVES { /* weights replace the scores */
      const floats even = exponential(scores[t][h] - top[h]), odd = exponential(scores[t + 1][h] - top[h]);
      weight_sum[h] += even + odd;
      scores[t / per][h] = as_words(kind, even, odd);
      if (kind == F32) scores[t + 1][h] = odd;
    }
    for (i64 d = 0; d < a->size; d += ROWS) {
      EACH sums[r][h] = so_far[d + r][h] * shrink[h];
      add_steps(kind, sums, values + from / per * width + d, 1, width, scores, round_up(length, per) / per);
      EACH so_far[d + r][h] = sums[r][h];
    }
  }

  for (i64 d = 0; d < a->size; d++) HALVES so_far[d][h] /= weight_sum[h];
  for (i64 i = 0; i < count; i++)
    for (i64 d = 0; d < a->size; d++) a->out[(first + i) * a->out_stride + head * a->size + d] = ((float *)so_far[d])[i];
}
#undef EACH
#undef HALVES

static __attribute__((noinline)) void attend_any_panel(int is_bf16, const FullAttention *a, i64 head, i64 first, i64 width,
                                                       const word *keys, const word *values) {
  if (HAS_BF16 && is_bf16) attend_panel(BF16_PAIRS, a, head, first, width, keys, values);
  else attend_panel(F32, a, head, first, width, keys, values);
}

/* Returns 1 if memory ran out. */
KERNEL int attend_fully(const FullAttention *a) {
  const int is_bf16 = HAS_BF16 && a->allows_bf16;
  const i64 width = round_up(a->size, LANES), count = round_up(a->keys, ROWS);
  const i64 words = count * width / (1 + is_bf16); /* of one head's keys, and of its values */
  word *packed = calloc(2 * words * a->heads + ROWS, sizeof(word)); /* a tile may read past the last value */
  if (!packed) return 1;
#pragma omp parallel if (a->heads * a->queries * a->keys * a->size > SMALL)
  {
#pragma omp for
    for (i64 head = 0; head < a->heads; head++) {
      word *keys = packed + 2 * words * head;
      if (is_bf16) pack_head(BF16_PAIRS, a, head, count, width, keys, keys + words);
      else pack_head(F32, a, head, count, width, keys, keys + words);
    }
#pragma omp for collapse(2) schedule(guided) nowait
    for (i64 head = 0; head < a->heads; head++)
      for (i64 first = 0; first < a->queries; first += PANEL) {
        const word *keys = packed + 2 * words * head;
        attend_any_panel(is_bf16, a, head, first, width, keys, keys + words);
      }
  }
  free(packed);
  return 0;
}

/* The same within each of `texts` texts, which lie one after another from `starts` [texts + 1] on. `group`
 * heads share their keys. A thread takes one head of a text, so that all it reads stays in its cache. */
KERNEL int attend_texts(const FullAttention *all, const i64 *starts, i64 texts, i64 group) {
  const int is_bf16 = HAS_BF16 && all->allows_bf16;
  const i64 width = round_up(all->size, LANES);
  i64 longest = 0;
  for (i64 text = 0; text < texts; text++) longest = MAX(longest, starts[text + 1] - starts[text]);
  const i64 words = round_up(longest, ROWS) * width;
  int failed = 0;
#pragma omp parallel reduction(| : failed) if (all->heads * all->queries * longest * all->size > SMALL)
  {
    word *keys = calloc(2 * words + ROWS, sizeof(word)), *values = keys + words;
    failed = !keys;
#pragma omp for collapse(2) schedule(dynamic, 2) nowait
    for (i64 text = 0; text < texts; text++)
      for (i64 head = 0; head < all->heads; head++) {
        if (failed) continue;
        const i64 start = starts[text];
        FullAttention a = *all;
        a.queries = a.keys = starts[text + 1] - start;
        a.q.data += head * a.q.head + start * a.q.token;
        a.k.data += head / group * a.k.head + start * a.k.token;
        a.v.data += head / group * a.v.head + start * a.v.token;
        a.out += head * a.size + start * a.out_stride;
        if (is_bf16) pack_head(BF16_PAIRS, &a, 0, round_up(a.keys, ROWS), width, keys, values);
        else pack_head(F32, &a, 0, round_up(a.keys, ROWS), width, keys, values);
        for (i64 first = 0; first < a.queries; first += PANEL) attend_any_panel(is_bf16, &a, 0, first, width, keys, values);
      }
    free(keys);
  }
  return failed;
}
