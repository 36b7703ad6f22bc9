// target[i] = i, with a thread for each element.
#include "generated_constants.cuh"
#include "elements.cuh"

struct Parameters {
  Index* target;
  i64 count;
};

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ Parameters p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (index < p.count) p.target[index] = Index(index);
}
