// Shared memory: a ring of stages, each warpgroup's two staging buffers, and the ring's barriers.
//
// A stage holds TILE_K terms: the rows of `a`, the codes, the planes, and the numbers of a rounded `a`.
#include "rounded.cuh"
#include "work.cuh"

constexpr int A_BOXES = TILE_K * sizeof(Term) / 128, A_BOX_BYTES = TILE_M * 128;
constexpr int CODE_LINE = TILE_K / HALVES;  // bytes of one column
constexpr int RUNS = CODE_LINE / RUN;
constexpr int GROUP_BARRIER = 1, TURN_BARRIER = GROUP_BARRIER + WARPGROUPS;  // one of each for each warpgroup

// A box of numbers for each row starts on 16 bytes, which may be up to three rows before a group does.
constexpr int ROW_NUMBERS = TILE_M + 4 * (GROUPING != UNGROUPED);

DEVICE bool needs_totals(const Work& work, u32 step) {
  return ROUNDS && HAS_OFFSETS && (step % STEPS_OF_TOTALS == STEPS_OF_TOTALS - 1 || step + 1 == work.end_step);
}

// A release can overtake a warp's earlier loads from the stage, unless this comes between them.
DEVICE void finish_reading() {
  fence_for_tma();
  __syncwarp();
}

template <class P> constexpr int numbers_in_a_step = P::SPAN < TILE_K ? TILE_K / P::SPAN : 1;
template <class P> constexpr int plane_box_bytes = numbers_in_a_step<P> * SEGMENT_COLUMNS * sizeof(typename P::Type);
template <class P> constexpr int plane_box_pitch = (plane_box_bytes<P> + 127) / 128 * 128;
template <class P> constexpr int plane_at = PLANES_AT[P::INDEX];

struct Ring {
  const u32 base = shared_base();
  u32 stage = 0, parity = 0;

  DEVICE u32 start() const { return base + stage * STAGE_BYTES; }
  DEVICE Barrier full() const { return {base + BARRIERS_AT + 8 * stage}; }
  DEVICE Barrier empty() const { return {base + BARRIERS_AT + 8 * (STAGES + stage)}; }

  DEVICE void advance() {
    const bool wraps = ++stage == STAGES;
    stage = wraps ? 0 : stage;
    parity ^= wraps;
  }

  // The low word of a descriptor, for a place in the stage.
  DEVICE u32 in_units(u32 offset) const {
    constexpr u32 WITHIN_BLOCK = 0x3ffff;  // in a cluster, an address also carries the block's rank
    return (start() & WITHIN_BLOCK) / 16 + offset / 16 + (1 << 16);
  }

  // Of the 32 bytes of each row of `a` that one wgmma takes.
  DEVICE u64 descriptor(int slice) const {
    return matrix_descriptor<128>(in_units(slice / 4 * A_BOX_BYTES + slice % 4 * 32));
  }
};

// Where a warp's 16 columns of one slab lie in a stage. Each warpgroup takes its share of every segment.
struct Columns {
  u32 segment, first;

  static DEVICE Columns of(int warp, int slab) {
    constexpr u32 SHARE = SEGMENT_COLUMNS / WARPGROUPS;
    const u32 in_group = slab * 64 + warp % 4 * 16;
    return {in_group / SHARE, warp / 4 * SHARE + in_group % SHARE};
  }

  DEVICE u32 line() const { return segment * SEGMENT_COLUMNS + first; }

  // For each run, the thread's word of each of its two columns.
  DEVICE void load_codes(u32 stage, int lane, u32 (&words)[RUNS][2]) const {
    const u32 own = (line() + lane % 16) * CODE_LINE + lane / 16 * RUN;
    UNROLL for (int run = 0; run < RUNS; run += 2) {
      load_matrices(stage + CODES_AT + (swizzled<CODE_LINE>(own) ^ run * RUN), words[run][0], words[run][1],
                    words[run + 1][0], words[run + 1][1]);
    }
  }

  // Of the block that holds term k of the stage, in the thread's column c.
  DEVICE BlockNumbers numbers(const Levels& levels, u32 stage, int lane, u32 c, u32 k) const {
    return BlockNumbers(levels, [&](auto plane) {
      using P = decltype(plane);
      const u32 position = k / P::SPAN * SEGMENT_COLUMNS + first + lane / 4 + 8 * c;
      const u32 box = stage + plane_at<P> + segment * plane_box_pitch<P>;
      return shared_at<typename P::Type>(box + position * sizeof(typename P::Type));
    });
  }
};
