/* Matrix products: rounds x, and shares the tiles among the threads. */

/* Many rows wait on arithmetic, so a panel of codes or of 16-bit floats is widened once for all of them.
 * An AVX-512 tile has the registers to do that in passing, which costs less. Returns the panel's new kind. */
static int widen_panel(const Matrix *m, i64 panel, floats *wide) {
  const char *w = m->weights + panel * m->steps * step_bytes(m->kind);
  if (LANES == 8 && is_coded(m->kind)) {
    const Tile t = {.w = w, .panel = panel, .ahead = w + AHEAD, .pace = step_bytes(m->kind)};
    multiply_coded_tile(0, m, &t, wide);
    return INT16;
  }
  if (LANES == 16 || is_paired(m->kind)) return m->kind;
#define CASE(kind) case kind: \
  for (i64 i = 0; i < m->steps; i++) widen(kind, w + i * step_bytes(kind), wide + 2 * i, wide + 2 * i + 1); \
  break;
  switch (m->kind) { CASE(BF16) CASE(F16) }
#undef CASE
  return F32;
}

/* The inputs that `count` columns meet, from the column `from` on. `gathered` is room for a run. */
INLINE const float *inputs_of(const Matrix *m, const float *x, i64 from, i64 count, float *gathered) {
  if (!m->order) return x + from;
  for (i64 i = 0; i < count; i++) gathered[i] = m->order[from + i] < m->inputs ? x[m->order[from + i]] : 0;
  return gathered;
}

static void round_tile(const Matrix *m, const float *x, i64 rows, Run *runs) {
  float gathered[RUN];
  for (i64 from = 0; from < m->columns; from += RUN)
    for (i64 r = 0; r < rows; r++) {
      const i64 count = MIN(RUN, m->columns - from);
      round_run(HAS_BF16 ? m->kind : INT16, inputs_of(m, x + r * m->inputs, from, count, gathered), count, runs++);
    }
}

INLINE i64 count_runs(const Matrix *m) { return (m->columns + RUN - 1) / RUN; }

/* One tile's rows, as in decoding. The time goes to reading the weights. */
static void few_rows(const Matrix *m, const float *x, float *y, i64 rows) {
  /* A tile's panels lie far apart, so that the next tile continues each of its streams. */
  const i64 width = tile_width(rows), apart = (m->outputs - 1) / (width * PANEL) + 1, bytes = step_bytes(m->kind);
#pragma omp parallel if (rows * m->inputs * m->outputs > SMALL)
  {
    Run rounded[rows * count_runs(m)]; /* each thread rounds for itself, which is quicker than waiting */
    if (is_paired(m->kind)) round_tile(m, x, rows, rounded);
#pragma omp for schedule(guided) nowait
    for (i64 panel = 0; panel < apart; panel++) {
      const char *w = m->weights + panel * m->steps * bytes;
      const char *ahead = w + AHEAD / width;
      const Tile t = {w, is_paired(m->kind) ? (const void *)rounded : x, y, panel, apart, ahead, bytes};
      if (is_coded(m->kind)) multiply_coded_tile(rows, m, &t, NULL);
      else multiply_tile(m->kind, rows, m, &t);
    }
  }
}

/* Tiles of even height, so each has over two rows. The time goes to arithmetic. */
static int many_rows(const Matrix *m, const float *x, float *y, i64 rows) {
  const i64 tiles = (rows + ROWS - 1) / ROWS, runs = count_runs(m), panels = (m->outputs - 1) / PANEL + 1;
  const i64 bytes = step_bytes(m->kind), size = m->steps * bytes;
  const i64 bands = (tiles - 1) / MAX(8, 12800 / m->steps) + 1; /* the rows of one stay in the L2 cache */
  /* Each tile's first row, and behind those the rounded rows. */
  i64 *firsts = malloc((tiles + 1) * sizeof(i64) + is_paired(m->kind) * rows * runs * sizeof(Run));
  if (!firsts) return 1;
  Run *rounded = is_paired(m->kind) ? (Run *)(firsts + tiles + 1) : NULL;
  for (i64 tile = 0; tile <= tiles; tile++) firsts[tile] = tile * rows / tiles;
  int failed = 0;
#pragma omp parallel reduction(| : failed) if (rows * m->inputs * m->outputs > SMALL)
  {
    floats *wide = aligned_alloc(64, m->steps * 2 * sizeof(floats));
    failed = !wide;
    if (rounded) {
#pragma omp for
      for (i64 i = 0; i < tiles; i++)
        round_tile(m, x + firsts[i] * m->inputs, firsts[i + 1] - firsts[i], rounded + firsts[i] * runs);
    }
#pragma omp for schedule(guided) nowait
    for (i64 job = 0; job < bands * panels; job++) {
      if (failed) continue;
      const i64 band = job / panels, panel = job % panels;
      const i64 from = band * tiles / bands, to = (band + 1) * tiles / bands;
      const char *w = m->weights + panel * size;
      int kind = widen_panel(m, panel, wide);
      /* Each tile fetches a part of the next panel. */
      Tile t = {.w = kind == m->kind ? w : (const char *)wide, .panel = panel, .ahead = w + size,
                .pace = (bytes - 1) / (to - from) + 1};
      for (i64 i = from; i < to; i++, t.ahead += m->steps * t.pace) {
        t.x = rounded ? (const void *)(rounded + firsts[i] * runs) : x + firsts[i] * m->inputs;
        t.y = y + firsts[i] * m->outputs;
        if (is_coded(kind)) { /* the first tile decodes for the others */
          multiply_coded_tile(firsts[i + 1] - firsts[i], m, &t, wide);
          kind = INT16;
          t.w = (const char *)wide;
        } else multiply_tile(kind, firsts[i + 1] - firsts[i], m, &t);
      }
    }
    free(wide);
  }
  free(firsts);
  return failed;
}

/* y [rows, outputs] = x [rows, inputs] times the matrix, plus bias [outputs] unless that is NULL.
 * Returns 1 if memory ran out. */
KERNEL int linear(Matrix *m, const float *bias, const float *x, float *y, i64 rows) {
  if (m->bias != bias) m->bias = bias; /* every thread reads this line of memory, so write it rarely */
  if (rows > ROWS) return many_rows(m, x, y, rows);
  if (rows) few_rows(m, x, y, rows);
  return 0;
}
