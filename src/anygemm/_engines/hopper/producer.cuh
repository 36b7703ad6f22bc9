// The one thread that feeds the ring.

// For split precision, the summed axis counts the products of pieces, smallest first. Two bits each give
// the piece of a and of b: (2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0).
constexpr u32 PIECES_OF_A = 0b00'00'01'01'00'10, PIECES_OF_B = 0b00'01'00'01'10'00;

// The blocks that need the same tile of a factor each load some of its lines, for all of them.
struct Sharing {
  u32 first_line;
  u16 blocks;  // a mask; 0 when no other block needs the tile
};

// Calls visit(map, coordinates, offset in the stage, blocks) for each box of each step of one item, and
// begin_step() before each step's boxes.
template <class Begin, class Visit>
DEVICE void walk(const Arguments& p, const Work& work, int steps, u32 a_box_bytes, Begin begin_step, Visit visit) {
  constexpr int B_LINES = B_K_MAJOR ? WIDTH : TILE_K, B_BOXES = B_K_MAJOR ? FactorB::BOXES : FactorB::BOXES / PARTS;
  constexpr u32 PART_BYTES = B_K_MAJOR ? WIDTH * 128 : B_BOXES * B_BOX_BYTES;
  const u32 rank_m = work.rank_m(), rank_n = work.rank_n();
  const Sharing a = {rank_n * (a_box_bytes / 256), u16(p.cluster_n == 1 ? 0 : (1 | 1 << p.cluster_m) << rank_m)};
  const Sharing b = {rank_m * (B_LINES / 2), u16(p.cluster_m == 1 ? 0 : 3 << 2 * rank_n)};
  Place place = work.place();
  int term = HAS_SUMMED_AXIS ? work.first_step / p.steps_per_term : 0;
  int k = (work.first_step - term * p.steps_per_term) * TILE_K;

  _Pragma("unroll 1") for (int step = 0; step < steps; step++) {
    begin_step();
    if constexpr (HAS_SUMMED_AXIS) place.outer[BATCH_AXES] = SPLIT_PRECISION ? PIECES_OF_A >> 2 * term & 3 : term;
    UNROLL for (int box = 0; box < FactorA::BOXES; box++) {
      const int inner = (A_K_MAJOR ? k : place.row) + box * FactorA::LINE, line = (A_K_MAJOR ? place.row : k) + a.first_line;
      visit(p.maps[0], coordinates(p.memories[0], inner, line, place), box * a_box_bytes + a.first_line * 128, a.blocks);
    }
    if constexpr (SPLIT_PRECISION) place.outer[BATCH_AXES] = PIECES_OF_B >> 2 * term & 3;
    UNROLL for (int part = 0; part < PARTS; part++) {
      UNROLL for (int box = 0; box < B_BOXES; box++) {
        const int inner = (B_K_MAJOR ? k : place.column) + box * FactorB::LINE;
        const int line = (B_K_MAJOR ? place.column : k) + b.first_line;
        const u32 offset = FactorA::BOXES * a_box_bytes + part * PART_BYTES + box * B_BOX_BYTES + b.first_line * 128;
        visit(p.maps[1 + part], coordinates(p.memories[1], inner, line, place), offset, b.blocks);
      }
    }
    k += TILE_K;
    if (HAS_SUMMED_AXIS && k == p.steps_per_term * TILE_K) k = 0, term++;
  }
}

// L2 is coherent, so this is safe while the previous kernel still runs, even if it writes these operands.
DEVICE void prefetch_first_steps(const Arguments& p) {
  Work work(p);
  if (p.prefetch_steps == 0 || !work.advance()) return;
  walk(p, work, min(work.steps(), p.prefetch_steps), Ring(p).a_box_bytes, [] {},
       [](const TensorMap& map, Coordinates at, u32, u16) { tma_prefetch<FACTOR_RANK>(map, at); });
}

DEVICE void produce(const Arguments& p) {
  Ring ring(p);
  Barrier full;
  u32 stage;
  const auto claim_stage = [&] {
    ring.empty().wait(ring.parity ^ 1);
    full = ring.full(), stage = ring.a();
    full.expect(ring.stage_bytes());
    ring.advance();
  };
  const auto load = [&](const TensorMap& map, Coordinates at, u32 offset, u16 blocks) {
    if (blocks) tma_multicast<FACTOR_RANK>(stage + offset, map, at, full, blocks);
    else tma_load<FACTOR_RANK>(stage + offset, map, at, full);
  };
  for (Work work(p); work.advance();) walk(p, work, work.steps(), ring.a_box_bytes, claim_stage, load);
}
