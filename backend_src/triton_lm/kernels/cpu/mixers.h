/* The operations of recurrent mixers. kernels/states.py describes the structs and the rings. */

enum { NO_SLOT = -1, STATE_TILE = 16 };
enum { ACROSS = STATE_TILE / LANES }; /* the vectors in a row of a state's tile */
enum { CHAINS = 4 };                  /* a tile's rows take turns at this many sums, which hides their latency */
enum { CHANNELS_AT_ONCE = 1024 };

typedef struct {
  i64 first, num_tokens, start, slot, num_drafts, num_accepted;
} StateChunk;

/* [slots, rows, width], with any stride over slots. */
typedef struct {
  float *data;
  i64 slot, rows, width;
} Ring;

INLINE float *ring_row(Ring ring, i64 slot, i64 position) { return ring.data + slot * ring.slot + position % ring.rows * ring.width; }
INLINE floats sigmoid(floats x) { return 1.f / (1.f + exponential(-x)); }

typedef struct {
  Ring inputs;
  const float *weight, *bias;
  i64 width, silu;
} ConvLayer;

/* The channels [from, to) of one chunk. */
static void convolve_chunk(const ConvLayer l, const StateChunk c, const float *x, i64 stride, float *y, i64 from, i64 to) {
  const i64 channels = l.inputs.width;
  const float *taps[l.width];
  for (i64 t = 0; t < c.num_tokens; t++) {
    const i64 oldest = t - l.width + 1, first_tap = MAX(0, -(c.start + oldest)); /* nothing precedes position 0 */
    for (i64 j = first_tap; j < l.width; j++)
      taps[j] = oldest + j >= 0 ? x + (oldest + j) * stride : ring_row(l.inputs, c.slot, c.start + oldest + j);
    for (i64 i = from; i < to; i += LANES) {
      floats sum = l.bias ? load(l.bias + i) : splat(0);
      for (i64 j = first_tap; j < l.width; j++) sum = multiply_add(load(l.weight + j * channels + i), load(taps[j] + i), sum);
      if (l.silu) sum *= sigmoid(sum);
      store(y + t * channels + i, sum);
    }
  }
  for (i64 t = MAX(0, c.num_tokens - l.inputs.rows); t < c.num_tokens; t++)
    memcpy(ring_row(l.inputs, c.slot, c.start + t) + from, x + t * stride + from, (to - from) * sizeof(float));
}

/* y is [tokens, channels], and rows of x are `stride` apart. 16 divides the channels. */
KERNEL void convolve(const ConvLayer *l, const StateChunk *chunks, i64 num_chunks, const float *x, i64 stride, float *y) {
  const i64 channels = l->inputs.width;
#pragma omp parallel for collapse(2) schedule(dynamic)
  for (i64 s = 0; s < num_chunks; s++)
    for (i64 from = 0; from < channels; from += CHANNELS_AT_ONCE) {
      const StateChunk c = chunks[s];
      float *out = y + c.first * channels;
      if (c.slot != NO_SLOT) convolve_chunk(*l, c, x + c.first * stride, stride, out, from, MIN(channels, from + CHANNELS_AT_ONCE));
      else if (!from) memset(out, 0, c.num_tokens * channels * sizeof(float));
    }
}

typedef struct {
  Ring decays, keys, updates;
  float *states;
  i64 slot_stride, heads, key_heads, key_size, value_size;
  const float *scan_decay, *scan_bias, *scan_skip; /* NULL for the delta rule */
  float least_step, most_step, epsilon;
} RecurrentLayer;

/* Those of reference/mixers.py. The last two have one number for each head. */
typedef struct {
  Heads q, k, v, rates, log_decays;
} RecurrentInputs;

typedef struct {
  floats part[ACROSS];
} TileRow;

INLINE const float *head_of(Heads x, i64 token, i64 head) { return x.data + token * x.token + head * x.head; }

#define EACH_PART UNROLL for (int p = 0; p < ACROSS; p++)
#define EACH_ROW for (i64 from = 0; from < size; from += CHAINS) UNROLL for (i64 chain = 0, i = from; chain < CHAINS; chain++, i++)
INLINE TileRow sum_of_chains(const TileRow *sums) {
  TileRow sum;
  EACH_PART sum.part[p] = (sums[0].part[p] + sums[1].part[p]) + (sums[2].part[p] + sums[3].part[p]);
  return sum;
}

/* key @ tile. */
INLINE TileRow recall(const TileRow *tile, const float *key, i64 size) {
  TileRow sums[CHAINS] = {0};
  EACH_ROW EACH_PART sums[chain].part[p] = multiply_add(splat(key[i]), tile[i].part[p], sums[chain].part[p]);
  return sum_of_chains(sums);
}

/* next = decay * tile + key x update. Returns query @ next. Meanwhile the following tile is fetched. */
INLINE TileRow advance(const TileRow *tile, TileRow *next, float decay, const float *key, TileRow update, const float *query, i64 size) {
  TileRow sums[CHAINS] = {0};
  EACH_ROW {
    __builtin_prefetch(tile + size + i);
    EACH_PART {
      const floats value = multiply_add(splat(key[i]), update.part[p], decay * tile[i].part[p]);
      sums[chain].part[p] = multiply_add(splat(query[i]), value, sums[chain].part[p]);
      next[i].part[p] = value;
    }
  }
  return sum_of_chains(sums);
}

/* The factor that gives x [size] a length of 1. */
INLINE float to_unit(const float *x, i64 size, float epsilon) {
  eight squares = {0};
  for (i64 i = 0; i < size; i += 8) squares += *(eight *)(x + i) * *(eight *)(x + i);
  return 1.f / sqrtf(total(squares) + epsilon);
}

/* One head of one chunk. Drafts advance `scratch`, which has room for a head's state.
 * q and k are used as they come, so the factors of their norms go to the output and the update. */
static void recur_head(const RecurrentLayer *l, const RecurrentInputs *in, const StateChunk c, i64 head, float *y, TileRow *scratch) {
  const i64 size = l->key_size, tiles = l->value_size / STATE_TILE, group = l->heads / l->key_heads, key_head = head / group;
  const int is_scan = l->scan_decay != NULL;
  TileRow *stored = (TileRow *)(l->states + c.slot * l->slot_stride) + head * tiles * size, *state = stored;
  if (!c.start) memset(stored, 0, tiles * size * sizeof(TileRow));
  for (i64 position = c.start - c.num_accepted; position < c.start; position++) {
    const float decay = ring_row(l->decays, c.slot, position)[head], *key = ring_row(l->keys, c.slot, position) + key_head * size;
    const TileRow *updates = (TileRow *)ring_row(l->updates, c.slot, position) + head * tiles;
    for (i64 n = 0; n < tiles; n++) advance(stored + n * size, stored + n * size, decay, key, updates[n], key, size);
  }
  for (i64 t = 0; t < c.num_tokens; t++) {
    const i64 row = c.first + t, position = c.start + t;
    const int is_draft = t >= c.num_tokens - c.num_drafts;
    const float *query = head_of(in->q, row, key_head), *key = head_of(in->k, row, key_head);
    const TileRow *values = (const TileRow *)head_of(in->v, row, head);
    TileRow *out = (TileRow *)y + (row * l->heads + head) * tiles, *next = is_draft ? scratch : stored;
    float rate = *head_of(in->rates, row, head), query_factor = 1, key_factor = 1, skip = 0, decay;
    if (is_scan) {
      rate += l->scan_bias[head];
      rate = rate > 20 ? rate : log1pf(expf(rate));
      rate = rate < l->least_step ? l->least_step : rate > l->most_step ? l->most_step : rate;
      decay = expf(l->scan_decay[head] * rate);
      skip = l->scan_skip[head];
    } else {
      decay = expf(*head_of(in->log_decays, row, head));
      query_factor = to_unit(query, size, l->epsilon) / sqrtf(size);
      key_factor = to_unit(key, size, l->epsilon);
    }
    for (i64 n = 0; n < tiles; n++) {
      TileRow update = is_scan ? (TileRow){0} : recall(state + n * size, key, size);
      EACH_PART update.part[p] = rate * key_factor * (values[n].part[p] - decay * key_factor * update.part[p]);
      const TileRow read = advance(state + n * size, next + n * size, decay, key, update, query, size);
      EACH_PART out[n].part[p] = query_factor * read.part[p] + skip * values[n].part[p];
      if (is_draft) ((TileRow *)ring_row(l->updates, c.slot, position))[head * tiles + n] = update;
    }
    state = next;
    if (is_draft) ring_row(l->decays, c.slot, position)[head] = decay;
    if (is_draft && head % group == 0) memcpy(ring_row(l->keys, c.slot, position) + key_head * size, key, size * sizeof(float));
  }
}
#undef EACH_ROW
#undef EACH_PART

/* y is [tokens, heads, value_size]. 8 divides the key size. Returns 1 if memory ran out. */
KERNEL int recur(const RecurrentLayer *l, const RecurrentInputs *in, const StateChunk *chunks, i64 num_chunks, float *y) {
  const i64 head_bytes = l->key_size * l->value_size * sizeof(float), width = l->heads * l->value_size;
  char *scratch = aligned_alloc(64, omp_get_max_threads() * head_bytes);
  if (!scratch) return 1;
#pragma omp parallel for collapse(2) schedule(dynamic, 2)
  for (i64 s = 0; s < num_chunks; s++)
    for (i64 head = 0; head < l->heads; head++) {
      const StateChunk c = chunks[s];
      if (c.slot != NO_SLOT) recur_head(l, in, c, head, y, (TileRow *)(scratch + omp_get_thread_num() * head_bytes));
      else if (!head) memset(y + c.first * width, 0, c.num_tokens * width * sizeof(float));
    }
  free(scratch);
  return 0;
}

/* x and y are [rows, width], and rows of the gate are `stride` apart. 16 divides the group's size. */
KERNEL void gated_norm(const float *x, const float *gate, i64 stride, const float *weight, float *y, i64 rows, i64 width,
                       i64 group_size, float epsilon, i64 is_before_norm, i64 is_silu) {
#pragma omp parallel for if (rows * width > 8192)
  for (i64 r = 0; r < rows; r++)
    for (i64 from = 0; from < width; from += group_size) {
      eight squares = {0};
      for (i64 i = from; i < from + group_size; i += LANES) {
        const floats value = load(x + r * width + i), g = load(gate + r * stride + i);
        floats gated = value * sigmoid(g);
        if (is_silu) gated *= g;
        squares = add_lanes(squares, is_before_norm ? gated * gated : value * value);
        store(y + r * width + i, gated * load(weight + i));
      }
      const float scale = 1.f / sqrtf(total(squares) / group_size + epsilon);
      for (i64 i = from; i < from + group_size; i += LANES) store(y + r * width + i, load(y + r * width + i) * scale);
    }
}
