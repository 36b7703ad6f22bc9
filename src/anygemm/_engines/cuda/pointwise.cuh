// A map with no reduction. Each thread takes DEPTH chunks, and fetches them all before it uses any.
#include "chunk.cuh"

struct Parameters {
  Elementwise elementwise;
  Divisor sizes[RANK];  // the last counts chunks
  i64 chunks, columns;
};

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ Parameters p) {
  let_next_kernel_start();
  Chunk chunks[DEPTH];
  UNROLL for (int d = 0; d < DEPTH; ++d) {
    Chunk& chunk = chunks[d];
    const u64 flat = (u64(blockIdx.x) * DEPTH + d) * THREADS + threadIdx.x;
    unravel<0, RANK>(flat, p.sizes, chunk.index);
    chunk.index[LAST] *= VECTOR;
    if constexpr (FOLLOWS_OUTPUT) {
      // Loads can be shifted but stores cannot, so each row's chunks start where the output is aligned.
      const u64 row = u64(p.elementwise.ports[OPERANDS].at<LAST>(chunk.index));
      chunk.index[LAST] -= row / sizeof(Port<OPERANDS>::Stored) % VECTOR;
      chunk.begin = max(-chunk.index[LAST], 0ll);
    }
    chunk.clip(flat < p.chunks, p.columns);
  }
  wait_for_previous_kernel();
  UNROLL for (Chunk& chunk : chunks) chunk.fetch(p.elementwise);
  UNROLL for (Chunk& chunk : chunks) {
    chunk.evaluate(p.elementwise);
    chunk.store(p.elementwise);
  }
}
