/* Sparse attention: choosing a token's best keys, and attending over chosen entries.
 *
 * The lanes of a vector are heads, which share an entry. So a head may have any size. */

enum { ENTRIES = 8 };        /* multiplied together */
enum { KEYS_A_TASK = 512 };  /* a thread scores this many in a row */
enum { TOKENS_SCORED = 16 }; /* at once, which bounds the scores' memory */

/* Span of sparse.py, with its EntryLayer. `kind` is F32, BF16 or F16. */
typedef struct {
  const char *entries;
  const i64 *block_tables, *table_starts, *first, *counts;
  const int32_t *chosen; /* [tokens, budget], or null */
  i64 budget, kind, stride, rate, kv_heads, width, key_size, value_start, value_size;
} Span;

INLINE i64 padded_width(const Span *s) { return (s->width + LANES - 1) / LANES * LANES; }

/* Widens ENTRIES of those that a token sees into rows of `padded_width`. The last one fills up. */
static void read_entries(const Span *s, i64 token, i64 kv_head, i64 start, float *rows) {
  const int bytes = WIDTH[s->kind];
  for (int e = 0; e < ENTRIES; e++) {
    const i64 column = MIN(start + e, s->counts[token] - 1);
    const i64 number = s->chosen ? s->chosen[token * s->budget + column] : s->first[token] + column;
    const i64 last_token = (number + 1) * s->rate - 1;
    const i64 block = s->block_tables[s->table_starts[token] + last_token / BLOCK];
    const i64 in_block = (last_token % BLOCK / s->rate * s->kv_heads + kv_head) * s->width;
    const char *entry = s->entries + (block * s->stride + in_block) * bytes;
    for (i64 i = 0; i < s->width; i += LANES) {
      floats tail = {0};
      const char *from = entry + i * bytes;
      if (s->width - i < LANES) from = memcpy(&tail, from, (s->width - i) * bytes);
      store(rows + e * padded_width(s) + i, read_cache(s->kind, from));
    }
  }
}

/* q [heads, size] -> [size] vectors, with 0 in the lanes that have no head. */
static void heads_to_lanes(const float *q, i64 heads, i64 size, floats *lanes) {
  for (i64 i = 0; i < size; i++)
    for (int head = 0; head < LANES; head++) lanes[i][head] = head < heads ? q[head * size + i] : 0;
}

INLINE void multiply_entries(const Span *s, const floats *q, const float *rows, floats *products) {
  const i64 width = padded_width(s);
  UNROLL for (int e = 0; e < ENTRIES; e++) products[e] = splat(0);
  for (i64 i = 0; i < s->key_size; i++)
    UNROLL for (int e = 0; e < ENTRIES; e++) products[e] = multiply_add(q[i], splat(rows[e * width + i]), products[e]);
}

/* The keys [start, end) of one token. `scores` has room for ENTRIES beyond them. */
static void score_keys(const Span *s, const float *q, const float *weights, i64 heads, i64 token, i64 start, i64 end, float *scores) {
  const i64 size = s->key_size, vectors = (heads + LANES - 1) / LANES;
  floats lanes[vectors][size], products[ENTRIES];
  float rows[ENTRIES * padded_width(s)];
  for (i64 v = 0; v < vectors; v++) heads_to_lanes(q + (token * heads + v * LANES) * size, heads - v * LANES, size, lanes[v]);
  for (; start < end; start += ENTRIES) {
    eight sums[ENTRIES] = {0};
    read_entries(s, token, 0, start, rows);
    for (i64 v = 0; v < vectors; v++) {
      const floats weight = load_some(weights + token * heads + v * LANES, heads - v * LANES);
      multiply_entries(s, lanes[v], rows, products);
      UNROLL for (int e = 0; e < ENTRIES; e++) sums[e] = add_lanes(sums[e], larger(products[e], splat(0)) * weight);
    }
    for (int e = 0; e < ENTRIES; e++) scores[start + e] = total(sums[e]);
  }
}

/* An integer in the order of the floats. Both zeros are equal. */
INLINE uint32_t rank_of_score(const float *score) {
  const int32_t bits = *score == 0 ? 0 : *(const word *)score;
  return bits ^ (bits >> 31 | INT32_MIN);
}

/* Finds the lowest chosen score a byte at a time, and then takes the keys in their order. */
static void take_best(const float *scores, i64 count, i64 budget, int32_t *chosen) {
  if (count <= budget) {
    for (i64 i = 0; i < budget; i++) chosen[i] = i < count ? i : -1;
    return;
  }
  i64 lowest = 0;      /* its bytes so far */
  i64 wanted = budget; /* of the keys whose scores start with those bytes */
  for (int shift = 24; shift >= 0; shift -= 8) {
    i64 found[256] = {0}, digit = 255;
    for (i64 i = 0; i < count; i++) {
      const i64 leading = rank_of_score(scores + i) >> shift;
      found[leading & 255] += leading >> 8 == lowest;
    }
    while (found[digit] < wanted) wanted -= found[digit--];
    lowest = lowest * 256 + digit;
  }
  for (i64 i = 0; i < count; i++) {
    const i64 rank = rank_of_score(scores + i);
    if (rank > lowest || (rank == lowest && wanted-- > 0)) *chosen++ = i;
  }
}

/* As `choose` of reference/sparse.py. Returns 1 if memory ran out. */
KERNEL int choose_keys(const Span *s, const float *q, const float *weights, int32_t *chosen, i64 tokens, i64 heads, i64 budget) {
  i64 tasks = 0; /* for each token */
  for (i64 token = 0; token < tokens; token++)
    if (s->counts[token] > budget) tasks = MAX(tasks, s->counts[token] / KEYS_A_TASK + 1);
  const i64 most = tasks * KEYS_A_TASK;
  float *scores = malloc((TOKENS_SCORED * most + 1) * sizeof(float));
  if (!scores) return 1;
#pragma omp parallel if (tokens * tasks > 1)
  for (i64 first = 0; first < tokens; first += TOKENS_SCORED) {
    const i64 rows = MIN(TOKENS_SCORED, tokens - first);
#pragma omp for schedule(dynamic)
    for (i64 task = 0; task < rows * tasks; task++) {
      const i64 row = task % rows, count = s->counts[first + row], start = task / rows * KEYS_A_TASK;
      if (count > budget && start < count)
        score_keys(s, q, weights, heads, first + row, start, MIN(count, start + KEYS_A_TASK), scores + row * most);
    }
#pragma omp for schedule(dynamic)
    for (i64 row = 0; row < rows; row++) take_best(scores + row * most, s->counts[first + row], budget, chosen + (first + row) * budget);
  }
  free(scores);
  return 0;
}

/* An online softmax for up to LANES heads of one token and key head. `q`, `sinks` and `out` start at them. */
static void attend_heads(const Span *spans, i64 num_spans, i64 token, i64 kv_head, i64 heads, const float *q, const float *sinks, float scale, float *out) {
  const i64 size = spans->value_size, width = padded_width(spans);
  floats lanes[spans->key_size], mixed[size], weights[ENTRIES];
  float rows[ENTRIES * width];
  floats top = sinks ? load_some(sinks, heads) : splat(-1e30f), sum = splat(sinks != NULL);
  heads_to_lanes(q, heads, spans->key_size, lanes);
  memset(mixed, 0, sizeof mixed);
  for (const Span *s = spans; s < spans + num_spans; s++)
    for (i64 start = 0; start < s->counts[token]; start += ENTRIES) {
      read_entries(s, token, kv_head, start, rows);
      multiply_entries(s, lanes, rows, weights);
      const floats old_top = top;
      UNROLL for (int e = 0; e < ENTRIES; e++) top = larger(top, weights[e] *= scale);
      const floats fade = exponential(old_top - top);
      sum *= fade;
      UNROLL for (int e = 0; e < ENTRIES; e++) sum += weights[e] = exponential(weights[e] - top) * splat(start + e < s->counts[token]);
      for (i64 i = 0; i < size; i++) {
        floats value = mixed[i] * fade;
        UNROLL for (int e = 0; e < ENTRIES; e++) value = multiply_add(weights[e], splat(rows[e * width + s->value_start + i]), value);
        mixed[i] = value;
      }
    }
  for (i64 i = 0; i < size; i++) mixed[i] /= sum;
  for (i64 head = 0; head < MIN(heads, LANES); head++)
    for (i64 i = 0; i < size; i++) out[head * size + i] = mixed[i][head];
}

/* As `attend` of reference/sparse.py. */
KERNEL void attend_spans(const Span *spans, i64 num_spans, const float *q, const float *sinks, float *out, i64 tokens, i64 heads, float scale) {
  const i64 kv_heads = spans->kv_heads, group = heads / kv_heads, vectors = (group + LANES - 1) / LANES;
#pragma omp parallel for schedule(dynamic) if (tokens * kv_heads * vectors > 1)
  for (i64 task = 0; task < tokens * kv_heads * vectors; task++) {
    const i64 token = task / vectors / kv_heads, kv_head = task / vectors % kv_heads, in_group = task % vectors * LANES;
    const i64 head = kv_head * group + in_group, row = token * heads + head;
    attend_heads(spans, num_spans, token, kv_head, group - in_group, q + row * spans->key_size, sinks ? sinks + head : NULL, scale, out + row * spans->value_size);
  }
}
