// target[..., j] = source[..., indices[..., j]], with a thread for each element.
#include "generated_constants.cuh"
#include "indexing.cuh"

struct Parameters {
  View<RANK> source, indices, target;
  Divisor sizes[RANK];
  i64 elements;
};

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ Parameters p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const u64 flat = u64(blockIdx.x) * THREADS + threadIdx.x;
  if (flat >= p.elements) return;
  i64 index[RANK];
  unravel<0, RANK>(flat, p.sizes, index);
  Word* target = reinterpret_cast<Word*>(p.target.at(index));
  index[RANK - 1] = *reinterpret_cast<const int*>(p.indices.at(index));
  *target = *reinterpret_cast<const Word*>(p.source.at(index));
}
