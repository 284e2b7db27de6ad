/* Adds each token's own LoRA to a layer's result: y += up.T @ (scales * (down @ x)).
 *
 * Tokens with the same LoRA form groups, which read its weights once. The weights of a LoRA that
 * no token uses are not read at all. */

enum { GROUP = 4 }; /* the most tokens in a group */
enum { BAND = 4 };  /* rows of `down` and `up` that are multiplied together */

/* LowRank of reference/lora.py. `inputs` and `outputs` are multiples of LANES. */
typedef struct {
  i64 kind, inputs, outputs;
  const char *down, *up;
  const float *scales;
  const i64 *bounds;
} LowRank;

typedef struct {
  i64 first, end; /* its LoRA's rows */
  i64 size;
  const float *x[GROUP];
  float *y[GROUP];
} Group;

/* One vector of each of a band's rows. Meanwhile the next band is fetched, in the order of memory. */
INLINE void load_band(int kind, const char *matrix, i64 width, const i64 *rows, i64 column, floats *w) {
  const char *ahead = matrix + ((rows[0] + BAND) * width + BAND * column) * WIDTH[kind];
  UNROLL for (int line = 0; line < BAND * LANES * WIDTH[kind]; line += 64) __builtin_prefetch(ahead + line, 0, LOCALITY);
  UNROLL for (int r = 0; r < BAND; r++) {
    const char *at = matrix + (rows[r] * width + column) * WIDTH[kind];
    w[r] = kind == BF16 ? widen_bf16(at) : kind == F16 ? widen_f16(at) : load(at);
  }
}

/* `kind` and `size` are constants once inlined, so that the sums stay in registers. */
#define EACH UNROLL for (int t = 0; t < size; t++) UNROLL for (int r = 0; r < BAND; r++)
INLINE void update_group(int kind, int size, const LowRank u, const Group g) {
  for (i64 from = g.first; from < g.end; from += BAND) {
    floats w[BAND], hidden[GROUP][BAND] = {0};
    i64 rows[BAND]; /* beyond the rank, the last row repeats with a scale of 0 */
    UNROLL for (int r = 0; r < BAND; r++) rows[r] = MIN(from + r, g.end - 1);
    for (i64 i = 0; i < u.inputs; i += LANES) {
      load_band(kind, u.down, u.inputs, rows, i, w);
      EACH hidden[t][r] = multiply_add(w[r], load(g.x[t] + i), hidden[t][r]);
    }
    EACH hidden[t][r] = splat(total(add_lanes((eight){0}, hidden[t][r])) * (from + r < g.end ? u.scales[from + r] : 0));
    for (i64 i = 0; i < u.outputs; i += LANES) {
      floats sums[GROUP];
      load_band(kind, u.up, u.outputs, rows, i, w);
      EACH sums[t] = multiply_add(w[r], hidden[t][r], r ? sums[t] : load(g.y[t] + i));
      UNROLL for (int t = 0; t < size; t++) store(g.y[t] + i, sums[t]);
    }
  }
}
#undef EACH

static __attribute__((noinline)) void update(const LowRank *u, const Group *g) {
#define CASE(kind, size) case kind * GROUP + size: update_group(kind, size, *u, *g); break;
#define SIZES(kind) CASE(kind, 1) CASE(kind, 2) CASE(kind, 3) CASE(kind, 4)
  switch (u->kind * GROUP + g->size) { SIZES(F32) SIZES(BF16) SIZES(F16) }
#undef SIZES
#undef CASE
}

/* x is [tokens, inputs], rows of y are `stride` apart, and `loras` is [tokens]. Returns 1 if memory
 * ran out. */
KERNEL int add_lora(const LowRank *u, const i64 *loras, const float *x, float *y, i64 stride, i64 tokens) {
  Group *groups = malloc((tokens + 1) * sizeof(Group));
  if (!groups) return 1;
  i64 count = 0;
  for (i64 token = 0; token < tokens; token++) { /* it joins its LoRA's latest group, if that has room */
    const i64 first = u->bounds[loras[token]], end = u->bounds[loras[token] + 1];
    if (first == end) continue;
    i64 i = count - 1;
    while (i >= 0 && groups[i].first != first) i--;
    if (i < 0 || groups[i].size == GROUP) groups[i = count++] = (Group){first, end};
    groups[i].x[groups[i].size] = x + token * u->inputs;
    groups[i].y[groups[i].size++] = y + token * stride;
  }
#pragma omp parallel for if (count > 1)
  for (i64 i = 0; i < count; i++) update(u, groups + i);
  free(groups);
  return 0;
}
