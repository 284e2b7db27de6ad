/* The small operations between a model's matrix products. */

/* e^x = 2^n * p(x - n ln 2), to about one ulp; 0 below -87. NaN stays NaN. */
INLINE floats exponential(floats x) {
  const ints underflows = x < -87.f;
  x = smaller(splat(88.f), x);
  const ints power = round_to_ints(x * 1.44269504f);
  const floats n = to_floats(power), r = x - n * 0.693359375f + n * 2.12194440e-4f;
  floats p = r * (1.f / 5040) + 1.f / 720;
  p = (((((p * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + .5f) * r + 1.f) * r + 1.f;
  return (floats)(~underflows & (ints)(p * (floats)((power + 127) << 23)));
}

/* y [size] = a + b. */
KERNEL void add(const float *a, const float *b, float *y, i64 size) {
#pragma omp simd
  for (i64 i = 0; i < size; i++) y[i] = a[i] + b[i];
}

/* y [rows, size] = a + b, or a * b. The rows of each are a stride apart, which may be 0. */
KERNEL void combine(const float *a, i64 a_stride, const float *b, i64 b_stride, float *y, i64 rows, i64 size, i64 multiplies) {
  for (i64 r = 0; r < rows; r++, a += a_stride, b += b_stride, y += size) {
    if (!multiplies) add(a, b, y, size);
    else
#pragma omp simd
      for (i64 i = 0; i < size; i++) y[i] = a[i] * b[i];
  }
}

/* y [rows, size] = silu(gate) * up, where x [rows, 2 size] is gate beside up. 16 divides size. */
KERNEL void silu_gate(const float *x, float *y, i64 rows, i64 size) {
#pragma omp parallel for if (rows > 4)
  for (i64 r = 0; r < rows; r++)
    for (i64 i = 0; i < size; i += LANES) {
      const floats gate = load(x + 2 * r * size + i), up = load(x + (2 * r + 1) * size + i);
      store(y + r * size + i, gate / (1.f + exponential(-gate)) * up);
    }
}

/* x (1 + tanh(u)) / 2, which equals x sigmoid(2u), for u = sqrt(2 / pi) (x + 0.044715 x^3). */
INLINE floats gelu_tanh(floats x) { return x / (1.f + exponential(x * (-1.59576912f - 0.0713548163f * x * x))); }

/* x (1 + erf(x / sqrt 2)) / 2. The erf is formula 7.1.26 of Abramowitz and Stegun, good to 1.5e-7. */
INLINE floats gelu_erf(floats x) {
  const floats size = larger(x, -x), t = 1.f / (1.f + 0.231641888f * size);
  const floats p = ((((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f) * t;
  return larger(splat(0), x) - .5f * size * p * exponential(-.5f * x * x);
}

/* y [size] = gelu(x). 16 divides size. */
KERNEL void gelu(const float *x, float *y, i64 size, i64 uses_tanh) {
#pragma omp parallel for if (size > 8192)
  for (i64 i = 0; i < size; i += LANES) store(y + i, uses_tanh ? gelu_tanh(load(x + i)) : gelu_erf(load(x + i)));
}

/* sum [rows, size] = x + addend, and y is its LayerNorm if `centered` and otherwise its RMSNorm.
 * Without an addend, `sum` is x. The bias may be NULL too. 8 divides size. */
KERNEL void norm(const float *x, const float *addend, float *sum, const float *weight, const float *bias,
                 float *y, i64 rows, i64 size, float epsilon, i64 centered) {
#pragma omp parallel for if (rows > 8)
  for (i64 r = 0; r < rows; r++) {
    float *row = sum + r * size, *out = y + r * size;
    if (addend) add(x + r * size, addend + r * size, row, size);
    eight sums = {0}, squares = {0};
    for (i64 i = 0; centered && i < size; i += 8) sums += *(eight *)(row + i);
    const float mean = total(sums) / size;
    for (i64 i = 0; i < size; i += 8) squares += (*(eight *)(row + i) - mean) * (*(eight *)(row + i) - mean);
    const float scale = 1.f / sqrtf(total(squares) / size + epsilon);
#pragma omp simd
    for (i64 i = 0; i < size; i++) out[i] = weight[i] * ((row[i] - mean) * scale);
    if (bias) add(out, bias, out, size);
  }
}

/* [heads, tokens, size] with any strides over heads and tokens. */
typedef struct {
  const float *data;
  i64 head, token;
} Heads;

/* y [tokens, heads, size] = x, with the first 2 * pairs elements of each head turned by its position.
 * If `interleaved`, neighbours form a pair, and a token has one angle for each pair. Otherwise element
 * i pairs with i + pairs, and a token has an angle for each element. Tokens' angles are `stride` apart. */
KERNEL void rotate(Heads x, const float *cos, const float *sin, i64 stride, float *y, i64 heads, i64 tokens,
                   i64 size, i64 pairs, i64 interleaved) {
#pragma omp parallel for if (tokens > 8)
  for (i64 t = 0; t < tokens; t++)
    for (i64 h = 0; h < heads; h++) {
      const float *in = x.data + h * x.head + t * x.token, *c = cos + t * stride, *s = sin + t * stride;
      float *out = y + (t * heads + h) * size;
      if (interleaved) {
#pragma omp simd
        for (i64 i = 0; i < pairs; i++) {
          out[2 * i] = fmaf(in[2 * i], c[i], -in[2 * i + 1] * s[i]);
          out[2 * i + 1] = fmaf(in[2 * i + 1], c[i], in[2 * i] * s[i]);
        }
      } else {
#pragma omp simd
        for (i64 i = 0; i < pairs; i++) {
          out[i] = fmaf(in[i], c[i], -in[i + pairs] * s[i]);
          out[i + pairs] = fmaf(in[i + pairs], c[i + pairs], in[i] * s[i + pairs]);
        }
      }
      for (i64 i = 2 * pairs; i < size; i++) out[i] = in[i];
    }
}
