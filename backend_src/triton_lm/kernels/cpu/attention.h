/* Attention over the paged cache. */

enum { BLOCK = 16 }; /* tokens in a block */
enum { LEAD = 3 };   /* a prefetch is this many blocks ahead */

/* One layer's cache: keys [blocks, kv_heads, key_size, 16], values [blocks, kv_heads, 16, value_size].
 * Both are stored as `kind`, which is F32, BF16 or F16. 16 divides value_size. A window, most_ahead
 * or softcap of 0 is off. See AttentionLayer in paged.py. */
typedef struct {
  char *keys, *values;
  const float *sinks, *slopes; /* for each head, or NULL */
  i64 key_stride, value_stride; /* the elements from one block to the next */
  i64 kind, heads, kv_heads, key_size, value_size, window, is_chunked, most_ahead;
  float scale, softcap;
} Layer;

/* One head's part of a block, in a cache whose elements are `width` bytes wide. */
INLINE char *keys_of(const Layer *l, int width, i64 block, i64 kv_head) {
  return l->keys + (block * l->key_stride + kv_head * BLOCK * l->key_size) * width;
}

INLINE char *values_of(const Layer *l, int width, i64 block, i64 kv_head) {
  return l->values + (block * l->value_stride + kv_head * BLOCK * l->value_size) * width;
}

/* The first position that a query sees. */
static __attribute__((noinline)) i64 first_visible(const Layer *l, i64 position) {
  if (!l->window) return 0;
  return l->is_chunked ? position - position % l->window : MAX(0, position + 1 - l->window);
}

/* How many later positions a token sees. `ahead` is NULL in a causal layer. */
INLINE i64 seen_ahead(const Layer *l, const i64 *ahead, i64 token) {
  if (!ahead) return 0;
  return l->most_ahead ? MIN(ahead[token], l->most_ahead) : ahead[token];
}

/* 16 numbers for each row of a tile: a part of its query, or its scores for one block. For a product
 * of the kind BF16_PAIRS, they are rounded to bf16 and fill the first half of each row. */
typedef float Strip[ROWS][16];

INLINE void store_operand(int kind, float *row, i64 at, floats v) {
  if (kind == BF16_PAIRS) *(shorts *)row = round_to_bf16(v);
  else store(row + at, v);
}

/* Set row r's scores [from, to) to -infinity. */
INLINE void hide(Strip *s, int r, int from, int to) {
  for (int i = from / LANES * LANES; from < to && i < to; i += LANES) {
    float *scores = s[i / BLOCK][r] + i % BLOCK;
    const ints hidden = (lane_numbers() >= from - i) & (lane_numbers() < to - i);
    store(scores, (floats)((hidden & (ints)splat(-INFINITY)) | (~hidden & (ints)load(scores))));
  }
}

/* Turn row r's scores [from, to) into weights that sum to 1, and the rest of the blocks [first, last)
 * into zeros. Its query is at `position`. */
static void softmax(const Layer *l, int kind, Strip *s, int r, i64 first, i64 from, i64 to, i64 last,
                    i64 position, i64 head) {
  const float sink = l->sinks ? l->sinks[head] : -INFINITY, slope = l->slopes ? l->slopes[head] : 0;
#define SCORE(i) s[(i) / BLOCK][r][(i) % BLOCK]
#define EACH_VECTOR for (i64 b = first; b < last; b++) UNROLL for (int i = 0; i < BLOCK; i += LANES)
  for (i64 i = from; l->softcap && i < to; i++) SCORE(i) = l->softcap * tanhf(SCORE(i) / l->softcap);
  if (slope) EACH_VECTOR {
    const floats distance = (float)(position - b * BLOCK - i) - to_floats(lane_numbers());
    store(s[b][r] + i, load(s[b][r] + i) - slope * larger(distance, -distance));
  }
  hide(s, r, first * BLOCK, from);
  hide(s, r, to, last * BLOCK);
  floats tops = splat(sink);
  EACH_VECTOR tops = larger(tops, load(s[b][r] + i));
  const float top = largest_lane(tops);
  eight sums = {0};
  EACH_VECTOR {
    const floats weights = exponential(load(s[b][r] + i) - top);
    store(s[b][r] + i, weights), sums = add_lanes(sums, weights);
  }
  const float share = 1.f / (total(sums) + (l->sinks ? expf(sink - top) : 0));
  EACH_VECTOR store_operand(HAS_BF16 ? kind : F32, s[b][r], i, load(s[b][r] + i) * share);
}

INLINE floats read_cache(int kind, const char *from) {
  return kind == F32 ? load(from) : kind == F16 ? widen_f16(from) : widen_bf16(from);
}

/* Store `size` numbers, `stride` elements apart. Rounds to the nearest even, as torch does. */
INLINE void write_cache(int kind, char *to, i64 stride, const float *from, i64 size) {
  for (i64 i = 0; i < size; i += LANES) {
    const floats wide = load_some(from + i, size - i);
    const shorts half = kind == F16 ? round_to_f16(wide) : round_to_bf16(wide);
    if (stride == 1 && kind == F32) store((float *)to + i, wide);
    else if (stride == 1) *(shorts *)(to + 2 * i) = half;
    else if (kind == F32) for (int j = 0; j < MIN(LANES, size - i); j++) ((float *)to)[(i + j) * stride] = wide[j];
    else for (int j = 0; j < MIN(LANES, size - i); j++) ((int16_t *)to)[(i + j) * stride] = half[j];
  }
}

/* Where two vectors of a block's first row lie, and the same for a block that is needed soon. */
typedef struct {
  const char *now[2], *next[2];
  i64 row_bytes;
} Rows;

#define EACH UNROLL for (int r = 0; r < rows; r++) UNROLL for (int h = 0; h < 2; h++)

/* sums[r] += a[r][k] * b[k]. BF16_PAIRS also adds the product for k + 1, if that row `has_second`. */
INLINE void add_product(int kind, int rows, floats sums[][2], Strip a, Rows b, i64 k, int has_second) {
  floats cached[2];
  UNROLL for (int h = 0; h < 2; h++) {
    const char *row = b.now[h] + k * b.row_bytes;
    if (kind != BF16_PAIRS) cached[h] = read_cache(kind, row);
    else cached[h] = pair_up(load_half(row), has_second ? load_half(row + b.row_bytes) : (half_bits){0});
  }
  EACH sums[r][h] = kind == BF16_PAIRS ? dot_bf16(splat_bits((const int16_t *)a[r] + k), cached[h], sums[r][h])
                                       : multiply_add(splat(a[r][k]), cached[h], sums[r][h]);
}

/* sums[r] += a[r][k] * b[k] for k below count, which is at most 16. */
INLINE void accumulate(int kind, int rows, floats sums[][2], Strip a, Rows b, i64 count) {
  const int stride = kind == BF16_PAIRS ? 2 : 1;
  if (LANES == 8 && rows == ROWS && count == 16) { /* as in a prefill, which is limited by the instruction rate */
    _Pragma("GCC unroll 16") for (int k = 0; k < 16; k++) {
      if (k % (4 / WIDTH[kind]) == 0) __builtin_prefetch(b.next[0] + k * b.row_bytes);
      add_product(kind, rows, sums, a, b, k, 0);
    }
    return;
  }
  i64 k = 0;
  NO_UNROLL for (; k + stride <= count; k += stride) {
    UNROLL for (int h = 0; h < LANES / 8; h++) UNROLL for (int i = 0; i < stride; i++)
      __builtin_prefetch(b.next[h] + (k + i) * b.row_bytes);
    add_product(kind, rows, sums, a, b, k, 1);
  }
  if (k < count) add_product(kind, rows, sums, a, b, k, 0);
}

/* A tile reads `count` blocks of keys, and then as many of values. The next head's keys follow. This is
 * the n-th block of all those. */
INLINE const char *upcoming(const Layer *l, int width, const i64 *table, i64 count, i64 kv_head, i64 n) {
  const int is_value = n >= count && n < 2 * count;
  if (n >= 2 * count) n -= 2 * count, kv_head++;
  const i64 block = table[MIN(n - is_value * count, count - 1)];
  return is_value ? values_of(l, width, block, kv_head) : keys_of(l, width, block, kv_head);
}

/* `rows` (token, head) pairs that share a key head, from pair number `pair` of one sequence.
 * `q`, `ahead` and `out` start at its first new token, whose position is `base`. `kind` is the layer's, or
 * BF16_PAIRS to multiply a BF16 cache in bf16. */
INLINE void attend_tile(int kind, int rows, const Layer *l, Heads q, const i64 *ahead, float *out, i64 kv_head,
                        i64 pair, i64 base, const i64 *table, Strip *scratch) {
  const i64 group = l->heads / l->kv_heads, D = l->key_size, V = l->value_size;
  i64 end = base + (pair + rows - 1) / group + 1; /* no row sees this position, or a later one */
  for (i64 token = pair / group; ahead && token * group < pair + rows; token++)
    end = MAX(end, base + token + 1 + seen_ahead(l, ahead, token));
  const i64 last = (end + BLOCK - 1) / BLOCK;
  const i64 first = first_visible(l, base + pair / group) / BLOCK;
  Strip *queries = scratch, *so_far = queries + (D + 15) / 16, *scores = so_far + V / 16;
  floats sums[ROWS][2];
#define TOKEN(r) ((pair + r) / group)
#define HEAD(r) (kv_head * group + (pair + r) % group)
#define AT(strips, r, i) (strips[(uint64_t)(i) / 16][r] + (uint64_t)(i) % 16)
#define ADDRESS(part_of, block, offset) \
  (part_of(l, WIDTH[kind], table[MIN(block, last - 1)], kv_head) + (offset) * WIDTH[kind])
#define KEYS(lanes) ADDRESS(keys_of, block + (lanes) / BLOCK, d * BLOCK + (lanes) % BLOCK)
#define VALUES(h) ADDRESS(values_of, block, at[h])
#define UPCOMING(n) upcoming(l, WIDTH[kind], table + first, last - first, kv_head, (n) - first + LEAD)
  for (int r = 0; r < rows; r++) {
    const float *query = q.data + HEAD(r) * q.head + TOKEN(r) * q.token;
    for (i64 d = 0; d < D; d += LANES) store_operand(kind, queries[d / 16][r], d % 16, load_some(query + d, D - d));
  }
  for (i64 block = first; block < last; block += 2 * LANES / BLOCK) {
    const char *next[] = {UPCOMING(block), UPCOMING(block + 1)};
    for (i64 d = 0; d < D; d += 16) { /* short runs, since some models' scores are huge */
      const i64 row_bytes = BLOCK * WIDTH[kind];
      const Rows keys = {{KEYS(0), KEYS(LANES)}, {next[0] + d * row_bytes, next[1] + d * row_bytes}, row_bytes};
      EACH sums[r][h] = splat(0);
      accumulate(kind, rows, sums, queries[d / 16], keys, MIN(16, D - d));
      EACH {
        float *to = AT((scores + block), r, h * LANES);
        store(to, multiply_add(sums[r][h], splat(l->scale), d ? load(to) : splat(0)));
      }
    }
  }
  for (int r = 0; r < rows; r++) {
    const i64 position = base + TOKEN(r);
    const i64 to = position + 1 + seen_ahead(l, ahead, TOKEN(r));
    softmax(l, kind, scores, r, first, first_visible(l, position), to, last, position, HEAD(r));
  }
  for (i64 block = first; block < last; block++) { /* slots past `end` hold garbage and are not read */
    const char *next = UPCOMING(last - first + block);
    for (i64 d = 0; d < V; d += 2 * LANES) {
      const i64 at[] = {d, MIN(d + LANES, V - LANES)}; /* an odd last vector is computed twice */
      const Rows values = {{VALUES(0), VALUES(1)}, {next + at[0] * WIDTH[kind], next + at[1] * WIDTH[kind]},
                           V * WIDTH[kind]};
      EACH sums[r][h] = block > first ? load(AT(so_far, r, at[h])) : splat(0);
      accumulate(kind, rows, sums, scores[block], values, MIN(BLOCK, end - block * BLOCK));
      EACH store(AT(so_far, r, at[h]), sums[r][h]);
    }
  }
#undef EACH
  for (int r = 0; r < rows; r++) {
    float *result = out + (TOKEN(r) * l->heads + HEAD(r)) * V;
    for (i64 d = 0; d < V; d += LANES) store(result + d, load(AT(so_far, r, d)));
  }
}

/* The arrays of PackedBatch in paged.py. */
typedef struct {
  const i64 *slots, *query_starts, *lengths, *table_starts, *tables;
  const i64 *ahead; /* NULL for a causal layer */
  i64 sequences, tokens;
} Batch;

/* Write the new keys and values to their slots, then attend: out is [tokens, heads, value_size].
 * Returns 1 if memory ran out. */
KERNEL int attend(const Layer *l, const Batch *s, Heads q, Heads k, Heads v, float *out) {
  const i64 D = l->key_size, V = l->value_size, group = l->heads / l->kv_heads;
  i64 longest = 0, most_queries = 1;
  for (i64 i = 0; i < s->sequences; i++) {
    longest = MAX(longest, s->lengths[i]);
    most_queries = MAX(most_queries, s->query_starts[i + 1] - s->query_starts[i]);
  }
  const i64 parts = MIN(16, (most_queries * group + ROWS - 1) / ROWS); /* to share a long prefill */
  /* A short context ends before prefetching pays, so a thread takes several heads in a row. */
  const i64 even_share = s->sequences * l->kv_heads / (2 * omp_get_max_threads());
  const i64 in_a_row = parts > 1 ? 1 : MAX(1, MIN(even_share, 2048 / (longest + BLOCK)));
  int failed = 0;
#pragma omp parallel reduction(| : failed) if (s->tokens * (longest + BLOCK) * l->heads * D > SMALL / 4)
  {
    Strip *scratch = aligned_alloc(64, ((D + V + longest) / 16 + 4) * sizeof(Strip));
    failed = !scratch;
#pragma omp for collapse(2)
    for (i64 h = 0; h < l->kv_heads; h++)
      for (i64 t = 0; t < s->tokens; t++) {
        const i64 block = s->slots[t] / BLOCK, slot = s->slots[t] % BLOCK, width = WIDTH[l->kind];
        write_cache(l->kind, keys_of(l, width, block, h) + slot * width, BLOCK, k.data + h * k.head + t * k.token, D);
        write_cache(l->kind, values_of(l, width, block, h) + slot * V * width, 1, v.data + h * v.head + t * v.token, V);
      }
#pragma omp for collapse(3) schedule(dynamic, in_a_row) nowait
    for (i64 i = 0; i < s->sequences; i++)
      for (i64 h = 0; h < l->kv_heads; h++)
        for (i64 part = 0; part < parts; part++) {
          const i64 start = s->query_starts[i], count = s->query_starts[i + 1] - start;
          const Heads queries = {q.data + start * q.token, q.head, q.token};
          const i64 *ahead = s->ahead ? s->ahead + start : NULL;
          for (i64 pair = part * ROWS; !failed && pair < count * group; pair += parts * ROWS) {
#define TILE(kind, n) attend_tile(kind, n, l, queries, ahead, out + start * l->heads * V, h, pair, \
                                  s->lengths[i] - count, s->tables + s->table_starts[i], scratch)
#define CASE(n) case n: if (n <= ROWS) \
  l->kind == F32 ? TILE(F32, n) : l->kind == F16 ? TILE(F16, n) : TILE(HAS_BF16 ? BF16_PAIRS : BF16, n); break;
            switch (MIN(ROWS, count * group - pair)) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) }
#undef CASE
#undef TILE
          }
        }
    free(scratch);
  }
  return failed;
}
