// Shared memory, and the ring of stages that TMA fills and wgmma drains.
//
// In order: the ring, each warp's staging buffers, each warpgroup's vectors, and the barriers. The ring comes
// first, as wgmma reads past the end of a tile that was loaded short or shifted. What it finds there only
// reaches rows and columns that are never stored.
#include "ptx.cuh"
#include "work.cuh"

constexpr int CONSUMER_WARPS = 8;
constexpr u32 GROUP_MEMORY = WARP_MEMORY + CONSUMER_WARPS * WARP_BYTES;
constexpr u32 FULL_BARRIERS = GROUP_MEMORY + 2 * GROUP_BYTES;
constexpr u32 EMPTY_BARRIERS = FULL_BARRIERS + 8 * MAX_STAGES;
constexpr u32 OPERAND_BARRIERS = EMPTY_BARRIERS + 8 * MAX_STAGES;  // two for each consumer warp

// One stage of a factor is a row of boxes, each made of lines along the contiguous axis.
template <class T, bool K_MAJOR, int ROWS, int LINE_BYTES> struct StagedFactor {
  static constexpr int LINE = LINE_BYTES / sizeof(T);
  static constexpr int BOXES = (K_MAJOR ? TILE_K : ROWS) / LINE;
  static constexpr int LINES = K_MAJOR ? ROWS : TILE_K;

  // Of the slice of K that one wgmma takes, which is 32 bytes or 16 lines. Sizes are in units of 16 bytes.
  static DEVICE u32 offset(u32 row, int slice, u32 box_size) {
    return K_MAJOR ? slice / 4 * box_size + row * 8 + slice % 4 * 2 : row / LINE * box_size + slice * LINE_BYTES;
  }
};
using FactorA = StagedFactor<A, A_K_MAJOR, TILE_M, 128>;
using FactorB = StagedFactor<B, B_K_MAJOR, TILE_N, B_LINE_BYTES>;
constexpr u32 B_BOX_BYTES = FactorB::LINES * B_LINE_BYTES;

struct Ring {
  const u32 stages, a_box_bytes;
  u32 stage = 0, parity = 0;

  DEVICE explicit Ring(const Arguments& p) : stages(p.stages), a_box_bytes((A_K_MAJOR ? p.a_rows : TILE_K) * 128) {}

  DEVICE u32 stage_bytes() const { return FactorA::BOXES * a_box_bytes + FactorB::BOXES * B_BOX_BYTES; }
  DEVICE u32 a() const { return shared_base() + stage * stage_bytes(); }
  DEVICE Barrier full() const { return {shared_base() + FULL_BARRIERS + 8 * stage}; }
  DEVICE Barrier empty() const { return {shared_base() + EMPTY_BARRIERS + 8 * stage}; }

  DEVICE void advance() {
    const bool wraps = ++stage == stages;
    stage = wraps ? 0 : stage;
    parity ^= wraps;
  }

  // For the producer whose stages start there. Returns by how many steps.
  DEVICE u32 advance_to_next_of(u32 first_stage) {
    const bool wraps = stage + PRODUCERS >= stages;
    const u32 steps = wraps ? stages - stage + first_stage : PRODUCERS;
    stage = wraps ? first_stage : stage + PRODUCERS;
    parity ^= wraps;
    return steps;
  }

  DEVICE void skip(u32 steps) {
    const u32 turns = (stage + steps) / stages;
    stage += steps - turns * stages;
    parity ^= turns & 1;
  }
};

template <int COUNT> DEVICE void initialise_barriers(u32 offset, u32 arrivals) {
  UNROLL for (int i = 0; i < COUNT; i++) Barrier{shared_base() + offset + 8 * i}.initialise(arrivals);
  publish_barriers();
}

// One lane of each of four warps. A barrier to a lane would be slower: the compiler fences each in turn.
DEVICE void set_up(const Arguments& p, int warp) {
  // A stage is free once every warp that reads it has said so, in every block that it is multicast to.
  if (warp == 0) initialise_barriers<MAX_STAGES>(EMPTY_BARRIERS, (PING_PONG ? 4 : 8) * gridDim.x);
  if (warp == 1) initialise_barriers<MAX_STAGES>(FULL_BARRIERS, 1);
  if (warp == 2 && LOAD_BYTES > 0) initialise_barriers<2 * CONSUMER_WARPS>(OPERAND_BARRIERS, 1);
  if (warp == 3) UNROLL for (int map = 0; map < MAPS; map++) prefetch_map(p.maps[map]);
}
