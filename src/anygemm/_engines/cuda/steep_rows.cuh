// Turns the steep rows of a loss's stored exponentials into their softmax. _loss/exponentials.py has the encoding.
#include "generated_constants.cuh"
#include "pack.cuh"

constexpr int VECTOR = 8;
using Vector = Pack<bf16, VECTOR>;

struct Parameters {
  bf16* stored;  // whose rows are padded to whole vectors
  const float* excess;
  i64 width, pitch;
};

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ Parameters p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const float excess = p.excess[blockIdx.x];
  if (!(excess > STEEP)) return;
  const float scale = expf(-excess);
  const auto probability = [&](bf16 stored) {
    const float x = widen(stored);
    return x < 0 ? expf(fminf(STEEP - x - excess, 0.0f)) : x * scale;
  };
  bf16* row = p.stored + blockIdx.x * p.pitch;
  const i64 whole = p.width / VECTOR * VECTOR;
  for (i64 column = threadIdx.x * VECTOR; column < whole; column += THREADS * VECTOR) {
    const Vector loaded = Vector::load(row + column);
    float values[VECTOR];
    UNROLL for (int i = 0; i < VECTOR; i++) values[i] = probability(loaded[i]);
    Vector::rounded(values).store(row + column);
  }
  const i64 last = whole + threadIdx.x;
  if (last < p.width) row[last] = stored<bf16>(probability(row[last]));
}
