// The one thread that feeds the ring.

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

// Calls visit(map, coordinates, offset in the stage, sharing) for each box of each step of one item, and
// begin_step(step) before each step's boxes.
template <class Begin, class Visit>
DEVICE void walk(const Arguments& p, const Work& work, int steps, u32 a_box_bytes, Begin begin_step, Visit visit) {
  constexpr int B_BOXES = B_K_MAJOR ? FactorB::BOXES : FactorB::BOXES / PARTS;
  constexpr u32 PART_BYTES = B_K_MAJOR ? WIDTH * 128 : B_BOXES * B_BOX_BYTES;
  const u32 rank_m = work.rank_m(), rank_n = work.rank_n();
  const Sharing a = {rank_n * (a_box_bytes / 256), u16(p.cluster_n == 1 ? 0 : (1 | 1 << p.cluster_m) << rank_m),
                     p.a_is_read_once != 0};
  const Sharing b = {rank_m * (B_K_MAJOR ? p.b_columns : TILE_K) / 2, u16(p.cluster_m == 1 ? 0 : 3 << 2 * rank_n), p.b_is_read_once != 0};
  Place place = work.place();
  int term = HAS_SUMMED_AXIS ? work.first_step / p.steps_per_term : 0;
  int k = GROUPING == GROUPED_K ? work.begin : (work.first_step - term * p.steps_per_term) * TILE_K;

  // `across` is the tile's first row or column of `size`, and `shift` moves along the contiguous axis.
  const auto corner = [&](const Memory& memory, bool k_major, int across, int size, int shift, Sharing sharing) {
    Coordinates at = GROUPING == GROUPED_K ? clipped(across, k, work.end)
                                           : coordinates(memory, k_major ? k : across, k_major ? across : k, place);
    at.at[0] += shift, at.at[1] += sharing.first_line;
    if (!k_major && at.at[0] >= size) at.at[0] = 0;  // any box is quicker than one out of bounds
    return at;
  };

  _Pragma("unroll 1") for (int step = 0; step < steps; step++) {
    begin_step(step);
    if constexpr (HAS_SUMMED_AXIS) place.outer[BATCH_AXES] = SPLIT_PRECISION ? PIECES_OF_A >> 2 * term & 3 : term;
    UNROLL for (int box = 0; box < FactorA::BOXES; box++) {
      const u32 offset = box * a_box_bytes + a.first_line * 128;
      visit(p.maps[0], corner(p.memories[0], A_K_MAJOR, place.row - place.a_shift, p.m, box * FactorA::LINE, a), offset, a);
    }
    if constexpr (SPLIT_PRECISION) place.outer[BATCH_AXES] = PIECES_OF_B >> 2 * term & 3;
    UNROLL for (int part = 0; part < PARTS; part++) {
      UNROLL for (int box = 0; box < B_BOXES; box++) {
        const u32 offset = FactorA::BOXES * a_box_bytes + part * PART_BYTES + box * B_BOX_BYTES + b.first_line * 128;
        visit(p.maps[1 + part], corner(p.memories[1], B_K_MAJOR, place.column - place.b_shift, p.n, box * FactorB::LINE, b), offset, b);
      }
    }
    k += TILE_K;
    if (HAS_SUMMED_AXIS && k == p.steps_per_term * TILE_K) k = 0, term++;
  }
}

// L2 is coherent, so this is safe while the previous kernel still runs, even if it writes these operands.
DEVICE void prefetch_first_steps(const Arguments& p) {
  if (p.prefetch_steps == 0) return;
  Work work(p);
  if (!work.advance()) return;
  walk(p, work, min(work.steps(), p.prefetch_steps), Ring(p).a_box_bytes, [](int) {},
       [](const TensorMap& map, Coordinates at, u32, Sharing) { tma_prefetch<LOAD_RANK>(map, at); });
}

DEVICE void produce(const Arguments& p) {
  Ring ring(p);
  const u32 unloaded_bytes = B_K_MAJOR ? FactorB::BOXES * PARTS * (WIDTH - p.b_columns) * 128 : 0;
  Barrier full;
  u32 stage;
  const auto claim_stage = [&](int step) {
    ring.empty().wait(ring.parity ^ 1);
    full = ring.full(), stage = ring.a();
    full.expect(ring.stage_bytes() - unloaded_bytes);
    ring.advance();
    if (step == 0) wait_for_previous_kernel();
  };
  const auto load = [&](const TensorMap& map, Coordinates at, u32 offset, Sharing sharing) {
    if (sharing.blocks) tma_multicast<LOAD_RANK>(stage + offset, map, at, full, sharing.blocks);
    else if (sharing.is_read_once) tma_load_once<LOAD_RANK>(stage + offset, map, at, full);
    else tma_load<LOAD_RANK>(stage + offset, map, at, full);
  };
  for (Work work(p); work.advance();) walk(p, work, work.steps(), ring.a_box_bytes, claim_stage, load);
  // Any sooner, and what the next kernel prefetches would leave L2 before it is used.
  let_next_kernel_start();
}
