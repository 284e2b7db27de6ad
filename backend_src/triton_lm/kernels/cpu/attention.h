/* Causal attention over the paged cache. */

enum { BLOCK = 16 };           /* tokens in a block */
enum { PARTS = BLOCK / LANES }; /* vectors in 16 floats */

/* One layer's cache: keys [blocks, kv_heads, key_size, 16], values [blocks, kv_heads, 16, value_size].
 * Both are stored as `kind`, which is F32, BF16 or F16. 16 divides value_size. A window or softcap
 * of 0 is off. */
typedef struct {
  char *keys, *values;
  const float *sinks;
  i64 kind, heads, kv_heads, key_size, value_size, window;
  float scale, softcap;
} Layer;

/* Turn scores [from, to) into weights that sum to 1, and the rest of [first, last) into zeros. */
static void softmax(const Layer *l, float *s, i64 first, i64 from, i64 to, i64 last, float sink) {
  for (i64 i = from; l->softcap && i < to; i++) s[i] = l->softcap * tanhf(s[i] / l->softcap);
  for (i64 i = first; i < from; i++) s[i] = -INFINITY;
  for (i64 i = to; i < last; i++) s[i] = -INFINITY;
  floats tops = splat(sink);
  for (i64 i = first; i < last; i += LANES) tops = larger(tops, load(s + i));
  float top = tops[0];
  for (int j = 1; j < LANES; j++) top = MAX(top, tops[j]);
  eight sums = {0};
  for (i64 i = first; i < last; i += LANES) {
    const floats weights = exponential(load(s + i) - top);
    store(s + i, weights), sums = add_lanes(sums, weights);
  }
  const float share = 1.f / (total(sums) + expf(sink - top));
  for (i64 i = first; i < last; i += LANES) store(s + i, load(s + i) * share);
}

INLINE floats read_cache(int kind, const char *from) {
  return kind == F32 ? load(from) : kind == F16 ? widen_f16(from) : widen_bf16(from);
}

/* Store `size` numbers, `stride` elements apart. Rounds to the nearest even, as torch does. */
INLINE void write_cache(int kind, char *to, i64 stride, const float *from, i64 size) {
  for (i64 i = 0; i < size; i++) {
    const union { float number; uint32_t bits; } x = {from[i]};
    if (kind == F32) ((float *)to)[i * stride] = x.number;
    else if (kind == F16) ((uint16_t *)to)[i * stride] = _cvtss_sh(x.number, _MM_FROUND_TO_NEAREST_INT);
    else ((uint16_t *)to)[i * stride] = isnan(x.number) ? 0x7FC0 : (x.bits + 0x7FFF + (x.bits >> 16 & 1)) >> 16;
  }
}

#define EACH UNROLL for (int r = 0; r < rows; r++) UNROLL for (int h = 0; h < PARTS; h++)

/* sums[r] += a[r][at] * b[0..15]. */
INLINE void add_product(int kind, int rows, floats sums[][PARTS], const float *const *a, i64 at, const char *b) {
  floats cached[PARTS];
  UNROLL for (int h = 0; h < PARTS; h++) cached[h] = read_cache(kind, b + h * LANES * WIDTH[kind]);
  EACH sums[r][h] = multiply_add(splat(a[r][at]), cached[h], sums[r][h]);
}

/* sums[r] += a[r][offset + k] * b[k * stride + 0..15] for k below count. */
INLINE void accumulate(int kind, int rows, floats sums[][PARTS], const float *const *a, i64 offset,
                       const char *b, i64 stride, i64 count, const char *ahead) {
  const i64 bytes = stride * WIDTH[kind];
  if (rows == ROWS && count == 16) { /* as in a prefill, which is limited by the instruction rate */
    _Pragma("GCC unroll 16") for (int k = 0; k < 16; k++) {
      if (k % (4 / WIDTH[kind]) == 0) __builtin_prefetch(ahead + k * bytes);
      add_product(kind, rows, sums, a, offset + k, b + k * bytes);
    }
    return;
  }
  for (i64 k = 0; k < count; k++) {
    __builtin_prefetch(ahead + k * bytes);
    add_product(kind, rows, sums, a, offset + k, b + k * bytes);
  }
}

/* `rows` (token, head) pairs that share a key head, from pair number `pair` of one sequence.
 * `q` and `out` start at its first new token, whose position is `base`. */
INLINE void attend_tile(int kind, int rows, const Layer *l, Heads q, float *out, i64 kv_head,
                        i64 pair, i64 base, const i64 *table, float *scores, i64 room) {
  const i64 group = l->heads / l->kv_heads, D = l->key_size, V = l->value_size;
  const i64 end = base + (pair + rows - 1) / group + 1, last = (end + BLOCK - 1) / BLOCK;
  const i64 first = l->window ? MAX(0, base + pair / group + 1 - l->window) / BLOCK : 0;
  const float *queries[ROWS], *weights[ROWS];
  floats sums[ROWS][PARTS];
#define TOKEN(r) ((pair + r) / group)
#define HEAD(r) (kv_head * group + (pair + r) % group)
#define ADDRESS(pool, block, size, offset) \
  (pool + ((table[MIN(block, last - 1)] * l->kv_heads + kv_head) * BLOCK * size + offset) * WIDTH[kind])
  for (int r = 0; r < rows; r++)
    queries[r] = q.data + HEAD(r) * q.head + TOKEN(r) * q.token, weights[r] = scores + r * room;
  for (i64 block = first; block < last; block++)
    for (i64 d = 0; d < D; d += 16) { /* short runs, since some models' scores are huge */
      EACH sums[r][h] = splat(0);
      accumulate(kind, rows, sums, queries, d, ADDRESS(l->keys, block, D, d * BLOCK), BLOCK, MIN(16, D - d),
                 ADDRESS(l->keys, block + 1, D, d * BLOCK));
      EACH {
        float *to = scores + r * room + block * BLOCK + h * LANES;
        store(to, multiply_add(sums[r][h], splat(l->scale), d ? load(to) : splat(0)));
      }
    }
  for (int r = 0; r < rows; r++) {
    const i64 to = base + TOKEN(r) + 1, from = l->window ? MAX(0, to - l->window) : 0;
    softmax(l, scores + r * room, first * BLOCK, from, to, last * BLOCK, l->sinks ? l->sinks[HEAD(r)] : -INFINITY);
  }
  for (i64 block = first; block < last; block++) /* slots past `end` hold garbage and are not read */
    for (i64 d = 0; d < V; d += 16) {
      float *so_far = scores + ROWS * room + d;
      EACH sums[r][h] = block > first ? load(so_far + r * V + h * LANES) : splat(0);
      accumulate(kind, rows, sums, weights, block * BLOCK, ADDRESS(l->values, block, V, d), V,
                 MIN(BLOCK, end - block * BLOCK), ADDRESS(l->values, block + 1, V, d));
      EACH store(so_far + r * V + h * LANES, sums[r][h]);
    }
#undef EACH
  for (int r = 0; r < rows; r++)
    memcpy(out + (TOKEN(r) * l->heads + HEAD(r)) * V, scores + ROWS * room + r * V, V * sizeof(float));
}

/* The arrays of PackedBatch in paged.py. */
typedef struct {
  const i64 *slots, *query_starts, *lengths, *table_starts, *tables;
  i64 sequences, tokens;
} Batch;

/* Write the new keys and values to their slots, then attend: out is [tokens, heads, value_size].
 * Returns 1 if memory ran out. */
KERNEL int attend(const Layer *l, const Batch *s, Heads q, Heads k, Heads v, float *out) {
  const i64 D = l->key_size, V = l->value_size, group = l->heads / l->kv_heads;
  const i64 most_queries = s->tokens - s->sequences + 1;
  const i64 parts = MIN(16, (most_queries * group + ROWS - 1) / ROWS); /* to share a long prefill */
  i64 room = 0;                                                        /* for a row of scores */
  for (i64 i = 0; i < s->sequences; i++) room = MAX(room, (s->lengths[i] / BLOCK + 1) * BLOCK);
  int failed = 0;
#pragma omp parallel reduction(| : failed) if (s->tokens * room * l->heads * D > SMALL / 4)
  {
    float *scores = aligned_alloc(64, ROWS * (room + V) * sizeof(float));
    failed = !scores;
#pragma omp for collapse(2)
    for (i64 h = 0; h < l->kv_heads; h++)
      for (i64 t = 0; t < s->tokens; t++) {
        const i64 head_block = s->slots[t] / BLOCK * l->kv_heads + h, slot = s->slots[t] % BLOCK;
        write_cache(l->kind, l->keys + (head_block * D * BLOCK + slot) * WIDTH[l->kind], BLOCK,
                    k.data + h * k.head + t * k.token, D);
        write_cache(l->kind, l->values + (head_block * BLOCK + slot) * V * WIDTH[l->kind], 1,
                    v.data + h * v.head + t * v.token, V);
      }
#pragma omp for collapse(3) schedule(dynamic) nowait
    for (i64 i = 0; i < s->sequences; i++)
      for (i64 h = 0; h < l->kv_heads; h++)
        for (i64 part = 0; part < parts; part++) {
          const i64 start = s->query_starts[i], count = s->query_starts[i + 1] - start;
          const Heads queries = {q.data + start * q.token, q.head, q.token};
          for (i64 pair = part * ROWS; !failed && pair < count * group; pair += parts * ROWS) {
#define TILE(kind, n) attend_tile(kind, n, l, queries, out + start * l->heads * V, h, pair, \
                                  s->lengths[i] - count, s->tables + s->table_starts[i], scores, room)
#define CASE(n) case n: if (n <= ROWS) l->kind == F32 ? TILE(F32, n) : l->kind == F16 ? TILE(F16, n) : TILE(BF16, n); break;
            switch (MIN(ROWS, count * group - pair)) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) }
#undef CASE
#undef TILE
          }
        }
    free(scores);
  }
  return failed;
}
