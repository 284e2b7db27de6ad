/* One tile of a matrix product, on weights at their stored width.
 *
 * A product advances in steps. In each, every output takes 32 bits of a row of x: one float, or a
 * pair of 16-bit numbers. Instructions multiply such a pair as fast as one float. */

enum { PANEL = 2 * LANES }; /* outputs whose weights lie together */
enum { WIDEST = 64 };       /* the most outputs in a tile */
enum { RUN = 64 };          /* inputs that are summed apart, and whose integers share a scale */

INLINE int is_paired(int kind) { return kind >= INT8; }
INLINE int is_integer(int kind) { return kind == INT8 || kind == INT16; }
INLINE int is_coded(int kind) { return kind >= INT4_ZEROS; }
INLINE int has_nibbles(int kind) { return kind == INT4_ZEROS || kind == TABLE4; }
INLINE i64 step_bytes(int kind) {
  if (is_coded(kind)) return has_nibbles(kind) ? PANEL : 2 * PANEL;
  return PANEL * WIDTH[kind] << is_paired(kind);
}

/* A weight matrix: weights [panels, steps, PANEL], and for integers scales [panels, groups, PANEL].
 * Outputs are padded with zeros to a multiple of WIDEST, and pairs to whole runs. `groups` is the
 * number of runs, or 1 if a single scale serves all the weights of an output. */
typedef struct {
  i64 kind, inputs, outputs, steps, groups;
  const char *weights;
  const float *scales, *bias;
  i64 columns;          /* the weights in a row: as many as there are inputs, unless it has an order */
  const int32_t *order; /* NULL, or each column's input. The number `inputs` stands for a zero */
  /* Only for codes.h. */
  i64 span_bits, spans;   /* 2^span_bits columns share a factor and an offset */
  const int16_t *factors; /* [panels, spans, PANEL], or with offsets [panels, spans, 2, PANEL] */
  const char *table;      /* 16 low bytes, four times over, and then the high ones alike */
} Matrix;

/* One run of one row of x, in 16 bits. A tile's rows lie as [runs, rows], to be read in order. */
typedef struct {
  int16_t values[RUN];
  float scale;
} Run;

/* Integers are scaled so that the run, as a vector, has a length of 32767. No run of weights is
 * longer than that, so by the Cauchy-Schwarz inequality a run's products sum to at most about 2^30. */
INLINE void round_run(int kind, const float *x, i64 count, Run *run) {
  float padded[RUN];
  if (count < RUN) x = memcpy(memset(padded, 0, sizeof padded), x, count * sizeof(float));
  if (kind == BF16_PAIRS) {
    UNROLL for (int i = 0; i < RUN; i += LANES) *(shorts *)(run->values + i) = round_to_bf16(load(x + i));
    return;
  }
  eight squares = {0};
  UNROLL for (int i = 0; i < RUN; i += 8) squares += *(const eight *)(x + i) * *(const eight *)(x + i);
  run->scale = sqrtf(total(squares) + 1e-36f) / 32767;
  UNROLL for (int i = 0; i < RUN; i += LANES)
    *(shorts *)(run->values + i) = __builtin_convertvector(round_to_ints(load(x + i) * (1 / run->scale)), shorts);
}

/* One step of a panel, as two vectors. BF16 is stored interleaved, to widen by a shift and a mask. */
INLINE void widen(int kind, const char *w, floats *low, floats *high) {
  const char *second = w + step_bytes(kind) / 2;
  if (kind == BF16) *low = (floats)((ints)load(w) << 16), *high = (floats)((ints)load(w) & ~0xFFFF);
  else if (kind == F16) *low = widen_f16(w), *high = widen_f16(second);
  else if (kind == INT8) *low = widen_int8(w), *high = widen_int8(second);
  else *low = load(w), *high = load(second);
}

/* One or the other, by the kind. For a cast between them, gcc would copy each sum in every step. */
typedef struct {
  floats real;
  ints integer;
} Sum;

INLINE void add_step(int kind, floats x, floats w, Sum *sum) {
  if (is_integer(kind)) sum->integer = dot_int16(x, w, sum->integer);
  else sum->real = is_paired(kind) ? dot_bf16(x, w, sum->real) : multiply_add(x, w, sum->real);
}

static __attribute__((noinline)) void store_edge(const Matrix *m, float *y, i64 column, floats v) {
  for (i64 j = 0; column + j < m->outputs; j++) y[column + j] = v[j] + (m->bias ? m->bias[column + j] : 0);
}

/* Some rows of x and y, and the panels that they meet. */
typedef struct {
  const char *w; /* the first panel's weights */
  const void *x; /* floats, or Runs */
  float *y;
  i64 panel, apart;  /* the first panel, and the distance to each further one */
  const char *ahead; /* weights to fetch meanwhile, */
  i64 pace;          /* this many bytes in each step */
} Tile;

INLINE void store_totals(int rows, int panels, const Matrix *m, const Tile *t, floats totals[][4][2]) {
  for (int p = 0; p < panels; p++)
    for (int h = 0; h < 2; h++) {
      const i64 column = (t->panel + p * t->apart) * PANEL + h * LANES;
      for (int r = 0; r < rows; r++) {
        float *y = t->y + r * m->outputs;
        if (column + LANES > m->outputs) store_edge(m, y, column, totals[r][p][h]);
        else if (m->bias) store(y + column, totals[r][p][h] + load(m->bias + column));
        else store(y + column, totals[r][p][h]);
      }
    }
}

/* `kind`, `rows` and `panels` are constants once inlined, so that the sums stay in registers. */
#define EACH UNROLL for (int r = 0; r < rows; r++) UNROLL for (int p = 0; p < panels; p++) \
  UNROLL for (int h = 0; h < 2; h++)

/* Adds one step's products. Rows of x are `row_bytes` apart, and panels `panel_bytes`. */
INLINE void step(int kind, int rows, int panels, Sum sums[][4][2], const char *x, i64 row_bytes,
                 const char *w, const char *ahead, i64 panel_bytes) {
  UNROLL for (int p = 0; p < panels; p++) {
    floats low, high;
    UNROLL for (int line = 0; line < step_bytes(kind); line += 64)
      __builtin_prefetch(ahead + p * panel_bytes + line, 0, LOCALITY);
    widen(kind, w + p * panel_bytes, &low, &high);
    UNROLL for (int r = 0; r < rows; r++) {
      const floats value = splat_bits(x + r * row_bytes);
      add_step(kind, value, low, &sums[r][p][0]);
      add_step(kind, value, high, &sums[r][p][1]);
    }
  }
}

INLINE void multiply(int kind, int rows, int panels, const Matrix *m, const Tile *t) {
  const i64 bytes = step_bytes(kind), panel_bytes = t->apart * m->steps * bytes, pace = t->pace;
  const i64 row_bytes = is_paired(kind) ? sizeof(Run) : 4 * m->inputs;
  const int unrolled = is_integer(kind) && rows > 3 ? LANES / 4 : 1; /* these are limited by the instruction rate */
  const char *w = t->w, *ahead = t->ahead;
  const float *scales = m->scales + t->panel * m->groups * PANEL;
  const Run *runs = t->x;
  floats totals[ROWS][4][2];
  Sum sums[ROWS][4][2];
  EACH totals[r][p][h] = splat(0);
  if (rows > 3) EACH __builtin_prefetch(t->y + r * m->outputs + t->panel * PANEL + h * LANES, 1);
  for (i64 from = 0; from < m->columns; from += RUN, runs += rows) {
    const char *x = is_paired(kind) ? (const char *)runs : (const char *)t->x + 4 * from;
    const char *end = x + (is_paired(kind) ? 2 * RUN : 4 * MIN(RUN, m->inputs - from));
    EACH sums[r][p][h] = (Sum){0};
    NO_UNROLL do
      UNROLL for (int i = 0; i < unrolled; i++, x += 4, w += bytes, ahead += pace)
        step(kind, rows, panels, sums, x, row_bytes, w, ahead, panel_bytes);
    while (x < end);
    if (!is_integer(kind)) {
      EACH totals[r][p][h] += sums[r][p][h].real;
    } else {
      EACH totals[r][p][h] = multiply_add(to_floats(sums[r][p][h].integer),
        load(scales + p * t->apart * m->groups * PANEL + h * LANES) * runs[r].scale, totals[r][p][h]);
      if (m->groups > 1) scales += PANEL;
    }
    __asm__("" : "+m"(totals)); /* keep them in memory: `sums` needs the registers */
  }
  store_totals(rows, panels, m, t, totals);
}
#undef EACH

/* How many panels a tile has. Few rows wait on memory, which is faster for several streams. */
INLINE i64 tile_width(i64 rows) { return rows == 1 ? WIDEST / PANEL : rows == 2 ? 2 : 1; }

INLINE void multiply_rows(int kind, i64 rows, const Matrix *m, const Tile *t) {
#define CASE(n) case n: if (n <= ROWS) multiply(kind, n, tile_width(n), m, t); break;
  switch (rows) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) }
#undef CASE
}

static __attribute__((noinline)) void multiply_tile(int kind, i64 rows, const Matrix *m, const Tile *t) {
#define CASE(kind) case kind: if (kind != BF16_PAIRS || HAS_BF16) multiply_rows(kind, rows, m, t); break;
  switch (kind) { CASE(F32) CASE(BF16) CASE(F16) CASE(INT8) CASE(INT16) CASE(BF16_PAIRS) }
#undef CASE
}
