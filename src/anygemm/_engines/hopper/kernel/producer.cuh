// The threads that feed the ring, one in each of PRODUCERS warps. Each always fills the same stages: a barrier's
// one bit of phase could not tell it whether another's filling had been drained.
#include "coordinates.cuh"
#include "ring.cuh"

// For split precision, the summed axis counts the products of pieces, smallest first. Two bits each give
// the piece of a and of b: (2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0).
constexpr u32 PIECES_OF_A = 0b00'00'01'01'00'10, PIECES_OF_B = 0b00'01'00'01'10'00;

constexpr int LOAD_RANK = GROUPING == GROUPED_K ? CLIPPED_RANK : FACTOR_RANK;

// The blocks that need the same tile of a factor each load some of its lines, for all of them.
struct Sharing {
  u32 first_line;
  u16 blocks;  // a mask; 0 when no other block needs the tile
  bool is_read_once;
};

// The boxes that make up the stages of one item.
struct Boxes {
  const Arguments& p;
  const Work& work;
  const u32 a_box_bytes;
  ShiftedPlace place;
  Sharing a, b;

  DEVICE Boxes(const Runs& work, const Ring& ring)
      : p(work.p), work(work), a_box_bytes(ring.a_box_bytes), place(shifted_place(work)) {
    const u32 rank_m = work.rank_m(), rank_n = work.rank_n(), b_lines = B_K_MAJOR ? p.b_columns : TILE_K;
    const u16 same_rows = (1 | 1 << p.cluster_m) << rank_m, same_columns = 3 << 2 * rank_n;
    a = {rank_n * (a_box_bytes / 256), p.cluster_n == 1 ? u16(0) : same_rows, p.a_is_read_once != 0};
    b = {rank_m * b_lines / 2, p.cluster_m == 1 ? u16(0) : same_columns, p.b_is_read_once != 0};
  }

  // `across` is the tile's first row or column of `size`, and `shift` moves along the contiguous axis.
  DEVICE Coordinates corner(const Memory& memory, bool k_major, int k, int across, int size, int shift,
                            Sharing sharing) const {
    Coordinates at = GROUPING == GROUPED_K ? clipped(across, work.begin + k, work.end)
                                           : coordinates(memory, k_major ? k : across, k_major ? across : k, place);
    at.at[0] += shift, at.at[1] += sharing.first_line;
    if (!k_major && at.at[0] >= size) at.at[0] = 0;  // any box is quicker than one out of bounds
    return at;
  }

  // Calls visit(map, coordinates, offset in the stage, sharing) for each.
  template <class Visit> DEVICE void of_step(u32 step, Visit visit) {
    constexpr int B_BOXES = B_K_MAJOR ? FactorB::BOXES : FactorB::BOXES / PARTS;
    constexpr u32 PART_BYTES = B_K_MAJOR ? WIDTH * 128 : B_BOXES * B_BOX_BYTES;
    const int term = HAS_SUMMED_AXIS ? (work.first_step + step) / p.steps_per_term : 0;
    const int k = (work.first_step + step - term * p.steps_per_term) * TILE_K;
    const int row = place.row - place.a_shift, column = place.column - place.b_shift;
    const u32 first_of_b = FactorA::BOXES * a_box_bytes + b.first_line * B_LINE_BYTES;
    if constexpr (HAS_SUMMED_AXIS) place.outer[BATCH_AXES] = SPLIT_PRECISION ? PIECES_OF_A >> 2 * term & 3 : term;
    UNROLL for (int box = 0; box < FactorA::BOXES; box++) {
      const u32 offset = box * a_box_bytes + a.first_line * 128;
      visit(p.maps[0], corner(p.memories[0], A_K_MAJOR, k, row, p.m, box * FactorA::LINE, a), offset, a);
    }
    if constexpr (SPLIT_PRECISION) place.outer[BATCH_AXES] = PIECES_OF_B >> 2 * term & 3;
    UNROLL for (int part = 0; part < PARTS; part++) {
      UNROLL for (int box = 0; box < B_BOXES; box++) {
        const u32 offset = first_of_b + part * PART_BYTES + box * B_BOX_BYTES;
        visit(p.maps[1 + part], corner(p.memories[1], B_K_MAJOR, k, column, p.n, box * FactorB::LINE, b), offset, b);
      }
    }
  }
};

// L2 is coherent, so this is safe while the previous kernel still runs, even if it writes these operands.
DEVICE void prefetch_first_steps(const Arguments& p) {
  if (p.prefetch_steps == 0) return;
  Runs work(p);
  if (!work.advance()) return;
  Boxes boxes(work, Ring(p));
  _Pragma("unroll 1") for (int step = 0; step < min(work.steps(), p.prefetch_steps); step++) {
    boxes.of_step(step, [](const TensorMap& map, Coordinates at, u32, Sharing) { tma_prefetch<LOAD_RANK>(map, at); });
  }
}

DEVICE void produce(const Arguments& p, u32 first_stage) {
  Ring ring(p);
  ring.stage = first_stage;
  const u32 unloaded_bytes = B_K_MAJOR ? FactorB::BOXES * PARTS * (WIDTH - p.b_columns) * 128 : 0;
  int step = first_stage;  // the next of its own, counted from the start of the item
  for (Runs work(p); work.advance(); step -= work.steps()) {
    Boxes boxes(work, ring);
    wait_for_previous_kernel();
    _Pragma("unroll 1") while (step < work.steps()) {
      const Barrier full = ring.full();
      const u32 stage = ring.a();
      ring.empty().wait(ring.parity ^ 1);
      full.expect(ring.stage_bytes() - unloaded_bytes);
      boxes.of_step(step, [&](const TensorMap& map, Coordinates at, u32 offset, Sharing sharing) {
        if (sharing.blocks) tma_multicast<LOAD_RANK>(stage + offset, map, at, full, sharing.blocks);
        else if (sharing.is_read_once) tma_load_once<LOAD_RANK>(stage + offset, map, at, full);
        else tma_load<LOAD_RANK>(stage + offset, map, at, full);
      });
      step += ring.advance_to_next_of(first_stage);
    }
  }
  // Any sooner, and what the next kernel prefetches would leave L2 before it is used.
  let_next_kernel_start();
  // A block must not exit while another's release is on its way to it, or the launch fails. A relaxed cluster
  // barrier would not do: it can overtake a release that waits behind stores.
  _Pragma("unroll 1") for (u32 stage = first_stage; gridDim.x > 1 && stage < ring.stages; stage += PRODUCERS) {
    ring.empty().wait(ring.parity ^ 1);
    ring.advance_to_next_of(first_stage);
  }
}
