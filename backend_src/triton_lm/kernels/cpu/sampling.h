/* The draw, without a sort. It picks the token that reference/sampling.py does. */

/* The top 24 bits of SplitMix64's output number `token` + 1, in [0, 1). */
INLINE float uniform(uint64_t seed, uint64_t token) {
  uint64_t bits = seed + (token + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return (int32_t)(bits >> 40) * 0x1p-24f;
}

/* Turns scores into weights in place: probabilities, scaled so that the largest is 1. */
INLINE void weigh(float *scores, i64 size, float temperature) {
  floats tops = splat(-INFINITY);
  for (i64 i = 0; i < size; i += LANES) tops = larger(tops, load(scores + i));
  float top = -INFINITY;
  for (int lane = 0; lane < LANES; lane++) top = MAX(top, tops[lane]);
  for (i64 i = 0; i < size; i += LANES) store(scores + i, exponential((load(scores + i) - top) / temperature));
}

/* The sum of the weights from `least` up. */
INLINE float mass_from(const float *weights, i64 size, float least) {
  eight sums = {0};
  for (i64 i = 0; i < size; i += LANES) {
    const floats some = load(weights + i);
    sums = add_lanes(sums, (floats)((ints)some & (some >= least)));
  }
  return total(sums);
}

/* The k-th largest weight, found bit by bit: floats from 0 up are ordered as their bits are. */
INLINE float kth_largest(const float *weights, i64 size, i64 k) {
  union { int32_t bits; float value; } found = {0};
  for (int32_t bit = 1 << 29; bit; bit >>= 1) {
    ints counts = {0};
    for (i64 i = 0; i < size; i += LANES) counts -= (ints)load(weights + i) >= (found.bits | bit);
    i64 count = 0;
    for (int lane = 0; lane < LANES; lane++) count += counts[lane];
    if (count >= k) found.bits |= bit;
  }
  return found.value;
}

/* Gumbel-max among the weights from `least` up: the token with the largest weight / -log(u). */
INLINE i64 gumbel_max(const float *weights, i64 size, float least, uint64_t seed) {
  i64 winner = 0;
  float best = 0;
  for (i64 token = 0; token < size; token++) {
    /* -log(u) >= 1 - u >= 2^-24, which spares most tokens their noise, and nearly all a logarithm. */
    if (!(weights[token] >= least && weights[token] > best * 0x1p-24f)) continue;
    const float u = uniform(seed, token);
    if (weights[token] <= best * (1 - u)) continue;
    const float key = weights[token] / -logf(MAX(u, 1e-20f));
    if (key > best) {
      best = key;
      winner = token;
    }
  }
  return winner;
}

/* tokens [count] from the rows `rows` of scores [..., vocab]. The other arrays are [count]. */
KERNEL int draw(const float *scores, i64 vocab, const i64 *rows, const uint64_t *seeds,
                const float *temperature, const float *top_k, const float *top_p, const float *min_p,
                i64 *tokens, i64 count) {
  const i64 size = (vocab + LANES - 1) / LANES * LANES;
  float *scratch = malloc(omp_get_max_threads() * size * sizeof(float));
  if (!scratch) return 1;
#pragma omp parallel for schedule(dynamic) if (count > 1 && count * vocab > SMALL)
  for (i64 d = 0; d < count; d++) {
    float *weights = scratch + omp_get_thread_num() * size;
    memcpy(weights, scores + rows[d] * vocab, vocab * sizeof(float));
    for (i64 i = vocab; i < size; i++) weights[i] = -INFINITY;
    weigh(weights, size, temperature[d]);
    const float kth = top_k[d] ? kth_largest(weights, size, top_k[d]) : 0;
    tokens[d] = gumbel_max(weights, vocab, MAX(kth, min_p[d]), seeds[d]);
    if (top_p[d] == 1) continue;
    /* A winner is outside the nucleus if the likelier tokens fill it. Then one of those wins. */
    const float nucleus = top_p[d] * mass_from(weights, size, kth);
    while (weights[tokens[d]] < 1) {
      const float above = nextafterf(weights[tokens[d]], 1);
      const float likelier = mass_from(weights, size, above);
      if (!likelier || likelier < nucleus) break; /* there is none if scores are NaN */
      tokens[d] = gumbel_max(weights, vocab, above, seeds[d]);
    }
  }
  free(scratch);
  return 0;
}
