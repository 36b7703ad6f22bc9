// target[i] = the sum of source[rows[i, j]] over j, in that order and in float32. Rows are whole 16-byte vectors.
#include "generated_constants.cuh"
#include "pack.cuh"

constexpr int VECTOR = 16 / sizeof(Element), IN_FLIGHT = 4;
using Vector = Pack<Element, VECTOR>;

struct Parameters {
  const Element* source;
  const i64* rows;
  Element* target;
  i64 width, terms;
};

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ Parameters p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const i64* rows = p.rows + blockIdx.x * p.terms;
  for (i64 column = threadIdx.x * VECTOR; column < p.width; column += THREADS * VECTOR) {
    float sums[VECTOR] = {};
    for (i64 first = 0; first < p.terms; first += IN_FLIGHT) {
      Vector loaded[IN_FLIGHT] = {};
      UNROLL for (int j = 0; j < IN_FLIGHT; j++) {
        if (first + j < p.terms) loaded[j] = Vector::load(p.source + rows[first + j] * p.width + column);
      }
      UNROLL for (int j = 0; j < IN_FLIGHT; j++) {
        UNROLL for (int i = 0; i < VECTOR; i++) sums[i] += convert<float>(loaded[j][i]);
      }
    }
    Vector::rounded(sums).store(p.target + blockIdx.x * p.width + column);
  }
}
