/* Products with 4-bit and FP8 codes, and with 8-bit ones that have zeros.
 *
 * Such a matrix is an INT16 matrix whose weights are worked out as they are needed. A code stands for
 * an int16 number, and its weight is number * factor / 32768 + offset. So the rows that decode a panel get
 * the very sums that later rows get from the decoded one.
 *
 * A vector of bytes holds one step of a panel, or two if the codes are nibbles: the low nibbles
 * first. Its outputs lie four of the first half, four of the second, and so on. So do the factors'. */

enum { SPAN = 16 }; /* the fewest columns that share a factor */

typedef struct {
  chars low, high; /* the table's two halves, repeated */
  pairs factors[2], offsets[2];
} Decoder;

INLINE int has_offsets(int kind) { return kind == INT4_ZEROS || kind == INT8_ZEROS; }

INLINE Decoder decoder_for(int kind, const Matrix *m) {
  Decoder d;
  if (kind == TABLE4 || kind == FP8) d.low = (chars)load(m->table), d.high = (chars)load(m->table + 64);
  return d;
}

/* The factors that a panel has at this column. Its offsets follow them. */
INLINE const int16_t *factors_at(int kind, const Matrix *m, i64 panel, i64 column) {
  return m->factors + ((panel * m->spans + (column >> m->span_bits)) * PANEL << has_offsets(kind));
}

INLINE void enter_span(int kind, Decoder *d, const int16_t *factors) {
  UNROLL for (int line = 0; line <= has_offsets(kind); line++) __builtin_prefetch(factors + 512 + line * 32);
  UNROLL for (int h = 0; h < 2; h++) {
    d->factors[h] = twice_each(h, (pairs)load(factors));
    if (has_offsets(kind)) d->offsets[h] = twice_each(h, (pairs)load(factors + PANEL));
  }
}

/* 64 times the numbers of E4M3. The table has minus a power of two for each exponent, since int16
 * holds -32768 and not 32768. So the significands get the opposite sign. */
INLINE pairs fp8_numbers(int half, const Decoder *d, chars codes) {
  const chars exponents = (chars)((pairs)codes >> 3) & 15;
  const chars significands = smaller_bytes(codes & 127, (codes & 7) | 8); /* a subnormal lacks the 8 */
  const chars is_positive = codes >= 0;
  const chars negated = ((chars)((pairs)significands << 3) ^ is_positive) - is_positive;
  const pairs powers = join_bytes(half, look_up(d->low, exponents), look_up(d->high, exponents));
  return scaled(join_bytes(half, (chars){0}, negated), powers);
}

/* One half of a step. Integer codes are signed, and go to the top bits of their numbers. */
INLINE pairs numbers_of(int kind, int step, int half, const Decoder *d, const char *w) {
  const pairs codes = (pairs)load(w + (has_nibbles(kind) ? step / 2 : step) * sizeof(chars));
  if (kind == FP8) return fp8_numbers(half, d, (chars)codes);
  if (kind == INT8_ZEROS) return join_bytes(half, (chars){0}, (chars)codes);
  if (kind == INT4_ZEROS) return join_bytes(half, (chars){0}, (chars)(codes << (step % 2 ? 0 : 4)) & -16);
  const chars nibbles = (chars)(codes >> (step % 2 ? 4 : 0)) & 15;
  return join_bytes(half, look_up(d->low, nibbles), look_up(d->high, nibbles));
}

/* The int16 weights of that half. `step` is 0 or 1, from `w` on. */
INLINE floats decode(int kind, int step, int half, const Decoder *d, const char *w) {
  pairs weights = scaled(numbers_of(kind, step, half, d, w), d->factors[half]);
  if (has_offsets(kind)) weights += d->offsets[half];
  return (floats)weights;
}

#define EACH_HALF UNROLL for (int h = 0; h < 2; h++)

/* Adds the products of two steps, from the column `i` of the runs on. `kept` gets their weights. A
 * single row sums the two steps apart, since a sum cannot take a product in every cycle. */
INLINE void two_steps(int kind, int rows, ints sums[][2], const Run *runs, i64 i, const Decoder *d,
                      const char *w, floats *kept) {
  UNROLL for (int step = 0; step < 2; step++) {
    floats weights[2];
    EACH_HALF weights[h] = decode(kind, step, h, d, w);
    if (tile_width(rows) == 1) EACH_HALF kept[2 * step + h] = weights[h];
    UNROLL for (int r = 0; r < rows; r++) {
      const floats value = splat_bits(runs[r].values + i + 2 * step);
      ints *sum = sums[rows == 1 ? step : r];
      EACH_HALF sum[h] = dot_int16(value, weights[h], sum[h]);
    }
  }
}

/* As `multiply`. It also leaves the panel's INT16 weights in `decoded`, if there is one, for the tiles
 * that follow. With no rows it does only that. The panels take turns, a run each, so that only one needs
 * registers. */
INLINE void multiply_codes(int kind, int rows, const Matrix *m, const Tile *t, floats *decoded) {
  const i64 bytes = step_bytes(kind), panel_bytes = t->apart * m->steps * bytes, pace = t->pace;
  const int panels = tile_width(rows);
  const int unrolled = rows > 2 ? 1 : SPAN / 4;
  const Run *runs = t->x;
  Decoder d = decoder_for(kind, m);
  floats totals[ROWS][4][2], discarded[RUN];
  ints sums[ROWS][2];
  UNROLL for (int r = 0; r < rows; r++) UNROLL for (int p = 0; p < panels; p++) EACH_HALF totals[r][p][h] = splat(0);
  for (i64 from = 0; from < m->columns; from += RUN, runs += rows)
    NO_UNROLL for (int p = 0; p < panels; p++) {
      const i64 panel = t->panel + p * t->apart;
      const char *w = t->w + p * panel_bytes + from / 2 * bytes;
      const char *ahead = t->ahead + p * panel_bytes + from / 2 * pace;
      floats *kept = decoded ? decoded + from : discarded; /* to store in vain costs less than to branch */
      UNROLL for (int r = 0; r < MAX(2, rows); r++) EACH_HALF sums[r][h] = (ints){0};
      NO_UNROLL for (i64 i = 0; i < RUN;) {
        const i64 end = i + SPAN;
        enter_span(kind, &d, factors_at(kind, m, panel, from + i));
        NO_UNROLL do
          UNROLL for (int n = 0; n < unrolled; n++, i += 4, w += 2 * bytes, ahead += 2 * pace) {
            UNROLL for (int line = 0; line < 2 * bytes; line += 64) __builtin_prefetch(ahead + line, 0, LOCALITY);
            two_steps(kind, rows, sums, runs, i, &d, w, kept + i);
          }
        while (i < end);
      }
      if (rows == 1) EACH_HALF sums[0][h] += sums[1][h];
      UNROLL for (int r = 0; r < rows; r++) EACH_HALF totals[r][p][h] = multiply_add(to_floats(sums[r][h]),
        load(m->scales + panel * PANEL + h * LANES) * runs[r].scale, totals[r][p][h]);
      __asm__("" : "+m"(totals)); /* keep them in memory: `sums` needs the registers */
    }
  store_totals(rows, panels, m, t, totals);
}

INLINE void multiply_coded_rows(int kind, i64 rows, const Matrix *m, const Tile *t, floats *decoded) {
#define CASE(n) case n: if (n <= ROWS) multiply_codes(kind, n, m, t, decoded); break;
  switch (rows) { CASE(0) CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) }
#undef CASE
}

static __attribute__((noinline)) void multiply_coded_tile(i64 rows, const Matrix *m, const Tile *t, floats *decoded) {
#define CASE(kind) case kind: multiply_coded_rows(kind, rows, m, t, decoded); break;
  switch (m->kind) { CASE(INT4_ZEROS) CASE(TABLE4) CASE(INT8_ZEROS) CASE(FP8) }
#undef CASE
}
#undef EACH_HALF
