/* The CPU kernels. Each output is summed in one fixed order, whatever else is in the batch, so a
 * row's result never depends on its neighbours. Python checks shapes and dtypes. */
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define KERNEL static __attribute__((noinline)) /* reached through `play` */
#define UNROLL _Pragma("GCC unroll 8")
#define NO_UNROLL _Pragma("GCC unroll 1")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef int64_t i64;
enum { SMALL = 1 << 17 }; /* multiplications not worth waking a thread for */

/* How weights are stored. The first three are multiplied in fp32, and also serve keys and values. */
enum { F32, BF16, F16, INT8, INT16, BF16_PAIRS };
static const int WIDTH[] = {4, 2, 2, 1, 2, 2}; /* the bytes of each */
enum { INT4_ZEROS = BF16_PAIRS + 1, TABLE4, INT8_ZEROS, FP8 }; /* see codes.h */

#include "vectors.h"

#include "elementwise.h"

#include "tile.h"

#include "codes.h"

#include "attention.h"
#include "full_attention.h"
#include "linear.h"
#include "lora.h"
#include "mixers.h"
#include "sampling.h"
#include "sparse.h"

/* A call as library.py packs it: the kernel's number, then its arguments. */
enum {
  LINEAR, COMBINE, SILU_GATE, GELU, NORM, ROTATE, ATTEND, ADD_LORA, DRAW,
  CONVOLVE, RECUR, GATED_NORM, CHOOSE_KEYS, ATTEND_SPANS, ATTEND_FULLY, ATTEND_TEXTS,
};
typedef struct {
  i64 kernel;
  union { i64 i; double f; void *p; } a[12];
} Call;

/* Makes the calls in order, and stops early once `seconds` have passed, but not before the first.
 * Returns how many it made, or -1 if memory ran out. */
i64 play(const Call *calls, i64 count, double seconds) {
#define P(n) c->a[n].p
#define I(n) c->a[n].i
#define HEADS(n) (Heads){P(n), I(n + 1), I(n + 2)}
  const double deadline = omp_get_wtime() + seconds;
  const Call *c = calls;
  int failed = 0;
  for (; c < calls + count && !failed && (c == calls || omp_get_wtime() < deadline); c++) switch (c->kernel) {
    case LINEAR: failed = linear(P(0), P(1), P(2), P(3), I(4)); break;
    case COMBINE: combine(P(0), I(1), P(2), I(3), P(4), I(5), I(6), I(7)); break;
    case SILU_GATE: silu_gate(P(0), P(1), I(2), I(3)); break;
    case GELU: gelu(P(0), P(1), I(2), I(3)); break;
    case NORM: norm(P(0), P(1), P(2), P(3), P(4), P(5), I(6), I(7), c->a[8].f, I(9)); break;
    case ROTATE: rotate(HEADS(0), P(3), P(4), I(5), P(6), I(7), I(8), I(9), I(10), I(11)); break;
    case ATTEND: failed = attend(P(0), P(1), HEADS(2), HEADS(5), HEADS(8), P(11)); break;
    case ATTEND_FULLY: failed = attend_fully(P(0)); break;
    case ATTEND_TEXTS: failed = attend_texts(P(0), P(1), I(2), I(3)); break;
    case CHOOSE_KEYS: failed = choose_keys(P(0), P(1), P(2), P(3), I(4), I(5), I(6)); break;
    case ATTEND_SPANS: attend_spans(P(0), I(1), P(2), P(3), P(4), I(5), I(6), c->a[7].f); break;
    case ADD_LORA: failed = add_lora(P(0), P(1), P(2), P(3), I(4), I(5)); break;
    case DRAW: failed = draw(P(0), I(1), P(2), P(3), P(4), P(5), P(6), P(7), P(8), I(9)); break;
    case CONVOLVE: convolve(P(0), P(1), I(2), P(3), I(4), P(5)); break;
    case RECUR: failed = recur(P(0), P(1), P(2), I(3), P(4)); break;
    case GATED_NORM: gated_norm(P(0), P(1), I(2), P(3), P(4), I(5), I(6), I(7), c->a[8].f, I(9), I(10)); break;
  }
  return failed ? -1 : c - calls;
}
