// The kernel for quantised weights. It is persistent: warpgroup 0 feeds the ring, and the others share each tile.
#include "epilogue.cuh"
#include "generated_loop.cuh"  // one of loop_*.cuh
#include "producer.cuh"
#include "stream_k.cuh"

DEVICE void consume(const Arguments& p, int warp, int lane) {
  // The shuffles keep both in registers. The compiler would read them from slow special ones at every step.
  Ring ring = {__shfl_sync(~0u, shared_base(), 0)};
  lane = __shfl_sync(~0u, lane, lane) & 31;
  u32 buffer = 0;
  if (TAKES_TURNS && warp / 4 == 1) signal_threads(TURN_BARRIER, 256);
  for (Work work(p); work.advance();) {
    const Place place = work.place();
    wait_for_previous_kernel();
    Sums sums = {};
    __syncwarp();  // lets the compiler keep the loop's state in uniform registers
    multiply(sums, ring, work, place, warp, lane);
    if (!work.finishes_tile()) {
      hand_over(sums, work, warp, lane);
    } else {
      if (work.first_step > 0) collect(sums, work, warp, lane);
      finish_tile(p, sums, place, buffer, warp, lane);
    }
    __syncwarp();
  }
}

extern "C" __global__ void __launch_bounds__(128 + 32 * TILE_WARPS, RESIDENT_BLOCKS)
KERNEL_NAME(const __grid_constant__ Arguments p) {
  // The shuffle tells the compiler that the value is the same across the warp.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  if (warp < 4 && elect_one()) set_up(p, warp);
  __syncwarp();
  if (gridDim.x > 1) sync_cluster();
  __syncthreads();

  if (warp < 4) {
    give_up_registers<PRODUCER_REGISTERS>();
    if (elect_one()) produce(p, warp);
  } else {
    take_registers<CONSUMER_REGISTERS>();
    consume(p, warp - 4, lane);
  }
}
