// How the blocks that share a tile's K add up their sums: through workspace, warp to warp, in a fixed order.
#include "activations.cuh"
#include "work.cuh"

// The workspace is never cleared. A flag counts as raised only when it holds this value, and the one warp
// that waits for it lowers it again.
constexpr u64 RAISED = 0x9d3c'6a51'e7b4'28f5;

struct alignas(16) Quad { Sum values[4]; };

constexpr int QUADS = sizeof(Sums) / sizeof(Quad) / SLABS;

struct Partial {
  Quad quads[SLABS][QUADS][32];
  alignas(128) u64 flag;
};

DEVICE Partial& partial_of(const Work& work, u32 cluster, int warp) {
  return reinterpret_cast<Partial*>(work.p.partials)[(cluster * gridDim.x + work.rank) * TILE_WARPS + warp % TILE_WARPS];
}

DEVICE void hand_over(const Sums& sums, const Work& work, int warp, int lane) {
  Partial& partial = partial_of(work, work.cluster, warp);
  UNROLL for (int slab = 0; slab < SLABS; slab++) {
    UNROLL for (int i = 0; i < QUADS; i++) {
      const Sum* from = &sums[slab][4 * i];
      partial.quads[slab][i][lane] = {{from[0], from[1], from[2], from[3]}};
    }
  }
  __syncwarp();
  if (lane == 0) store_release(&partial.flag, RAISED);
}

DEVICE void collect(Sums& sums, const Work& work, int warp, int lane) {
  const u32 first = work.first_contributor();
  // The warp waits as one. A loop for each lane would cost the main loop its uniform registers.
  for (u32 lowest = first; lowest < work.cluster; lowest += 32) {
    const bool has_flag = lowest + lane < work.cluster;
    u64& flag = partial_of(work, lowest + lane, warp).flag;
    while (__any_sync(~0u, has_flag && load_acquire(&flag) != RAISED)) {}
    if (has_flag) flag = 0;
  }
  __syncwarp();
  // As many blocks' loads in flight as registers allow.
  constexpr int TOGETHER = SLABS * QUADS <= 4 ? 4 : SLABS * QUADS <= 8 ? 2 : 1;
  _Pragma("unroll TOGETHER") for (u32 cluster = first; cluster < work.cluster; cluster++) {
    const Partial& partial = partial_of(work, cluster, warp);
    UNROLL for (int slab = 0; slab < SLABS; slab++) {
      UNROLL for (int i = 0; i < QUADS; i++) {
        const Quad quad = partial.quads[slab][i][lane];
        UNROLL for (int j = 0; j < 4; j++) sums[slab][4 * i + j] = op::add(sums[slab][4 * i + j], quad.values[j]);
      }
    }
  }
}
