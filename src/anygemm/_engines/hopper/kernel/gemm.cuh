// The kernel. It is persistent: warpgroup 0 feeds the ring, and warpgroups 1 and 2 multiply.
//
// Cooperative: the two take half of each tile's rows. Ping-pong: they take whole tiles in turn, so that one's
// epilogue hides behind the other's main loop.
#include "generated_epilogue.cuh"
#include "producer.cuh"
#include "stream_k.cuh"
#include "generated_loop.cuh"  // one of loop_*.cuh

constexpr int TURN_BARRIER = 1, GROUP_BARRIER = 3;  // one of each for each consumer warpgroup

#define EACH_PORT(call) epilogue.each([&](auto& port) { port.call; })

DEVICE void request_operands(Epilogue& epilogue, const Context& c, Patch patch) {
  if (LOAD_BYTES == 0 || patch.strip >= STRIPS || c.lane != 0) return;
  c.load_barrier(patch).expect(LOADED_BYTES);
  EACH_PORT(request(c, patch));
}

// Each warp stages and stores its own patches, so that it waits for no other.
DEVICE void finish_patch(Epilogue& epilogue, const Context& c, const Sums& sums, Patch patch) {
  const int column = ROLLS_STRIPS ? 0 : patch.column();
  if constexpr (LOAD_BYTES > 0) c.load_barrier(patch).wait((c.patches_done + patch.index()) / 2 % 2);
  UNROLL for (int i = 0; i < VALUES; i++) {
    Sum parts[PARTS];
    UNROLL for (int part = 0; part < PARTS; part++) parts[part] = sums[patch.slab][(part * WIDTH + column) / 2 + i];
    epilogue.compute(c, patch, i, parts);
  }
  if (STORES_BY_TMA && c.lane == 0) wait_for_stores<STORE_BUFFERS - 1>();
  __syncwarp();
  EACH_PORT(stage(c, patch));
  if constexpr (STORES_BY_TMA || LOAD_BYTES > 0) fence_for_tma();
  __syncwarp();
  if (STORES_BY_TMA && c.lane == 0) {
    EACH_PORT(send(c, patch));
    commit_stores();
  }
  request_operands(epilogue, c, patch.later(2));
  EACH_PORT(copy_out(c, patch));
}

DEVICE void finish_tile(Epilogue& epilogue, Context& c, Sums& sums) {
  const auto sync_group = [&] { sync_threads(GROUP_BARRIER + c.warp / 4, 128); };
  if constexpr (GROUP_BYTES > 0) {
    sync_group();  // the last tile's readers are done
    EACH_PORT(publish(c));
    sync_group();
  }
  // Unrolled, a long epilogue would outgrow the instruction cache. Registers cannot be indexed, so a rolled
  // loop moves the next strip's sums into the first one's place.
  constexpr int UNROLLED = ROLLS_STRIPS ? 1 : STRIPS;
  _Pragma("unroll UNROLLED") for (int strip = 0; strip < STRIPS; strip++) {
    UNROLL for (int slab = 0; slab < SLABS; slab++) {
      finish_patch(epilogue, c, sums, {slab, strip});
      UNROLL for (int i = 0; ROLLS_STRIPS && i < TILE_N / 2; i++) {
        if (i % (WIDTH / 2) + VALUES < WIDTH / 2) sums[slab][i] = sums[slab][i + VALUES];
      }
    }
  }
  if constexpr (REDUCES_COLUMNS) sync_group();
  EACH_PORT(after_patches(c));
  c.patches_done += PATCHES;
}

DEVICE void consume(const Arguments& p, int warp, int lane) {
  const int group = warp / 4, row_in_tile = PING_PONG ? 0 : group * GROUP_ROWS;
  Context c = {p, warp, lane};
  Ring ring(p);
  if (PING_PONG && group == 1) signal_threads(TURN_BARRIER, 256);
  int turn = 0;
  Epilogue epilogue;
  for (Runs work(p); work.advance(); turn ^= 1) {
    if (PING_PONG && turn != group) {
      ring.skip(work.steps());
      continue;
    }
    c.place = shifted_place(work);
    c.place.row += row_in_tile;
    if constexpr (REDUCES_ROWS) c.link = work.link();
    if (!PING_PONG && c.place.row >= c.place.end_row) {
      stand_by(ring, work, lane);
      continue;
    }
    const bool finishes = work.finishes_tile(), has_rows = c.warp_row(0) < p.m;
    wait_for_previous_kernel();  // as late as can be, so that the arithmetic above overlaps that kernel
    EACH_PORT(before_sums(c));
    if (finishes) request_operands(epilogue, c, {}), request_operands(epilogue, c, Patch{}.later(1));

    Sums sums = {};  // left undefined, they make NVRTC 12 serialise every wgmma
    if constexpr (PING_PONG) sync_threads(TURN_BARRIER + group, 256);
    else __syncwarp();  // lets the compiler keep the loop's state in uniform registers
    const Origin origin = {u32(row_in_tile + min(c.place.a_shift, TILE_M - 8)), u32(min(c.place.b_shift, WIDTH - 8))};
    multiply(sums, ring, work, origin, lane, [&] {
      if constexpr (PING_PONG) signal_threads(TURN_BARRIER + 1 - group, 256);
    });
    if (!finishes) {
      if (has_rows) hand_over(sums, work, warp, lane);
      if constexpr (!PING_PONG) __syncwarp();  // or the main loop's descriptors leave the uniform registers
      continue;
    }
    if (work.first_step > 0 && has_rows) collect(sums, work, warp, lane);
    finish_tile(epilogue, c, sums);
  }
  if (STORES_BY_TMA && lane == 0) wait_for_stores<0>();
}

extern "C" __global__ void __launch_bounds__(384, 1) KERNEL_NAME(const __grid_constant__ Arguments p) {
  // The shuffle tells the compiler that the value is the same across the warp.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  if (warp < 4 && elect_one()) set_up(p, warp);
  __syncwarp();
  if (gridDim.x > 1) sync_cluster();
  __syncthreads();

  if (warp < 4) {
    give_up_registers<40>();
    if (warp < PRODUCERS && elect_one()) produce(p, warp);
    if (warp == PRODUCERS && elect_one()) prefetch_first_steps(p);
  } else {
    take_registers<232>();
    consume(p, warp - 4, lane);
  }
}
