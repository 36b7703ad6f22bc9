// The threads that feed the ring. Three fill their own share of every stage, as one could not issue all the boxes
// fast enough, and a fourth prefetches.
#include "stages.cuh"

constexpr int PRODUCERS = 3;

// Calls visit(map, coordinates, offset in the stage) for each box of one step.
struct Boxes {
  const Arguments& p;
  const Place& place;
  int step;

  DEVICE int column(int segment) const { return p.first_columns[segment] + place.column * SPACING; }

  // Blocks that need the same codes each take a share of the columns.
  template <class Visit> DEVICE void of_codes(u32 share, Visit visit) const {
    const int skipped = share * SEGMENT_COLUMNS / 2;
    UNROLL for (int segment = 0; segment < SEGMENTS; segment++) {
      visit(p.codes, {{step * CODE_LINE, column(segment) + skipped, place.outer[0] * p.b_is_batched}},
            CODES_AT + (segment * SEGMENT_COLUMNS + skipped) * CODE_LINE);
    }
  }

  template <class Visit> DEVICE void of_planes(Visit visit) const {
    each_plane([&](auto plane) {
      using P = decltype(plane);
      UNROLL for (int segment = 0; segment < SEGMENTS; segment++) {
        visit(p.planes[P::INDEX], {{column(segment), int(u32(step * TILE_K) / P::SPAN), place.outer[0] * p.b_is_batched}},
              plane_at<P> + segment * plane_box_pitch<P>);
      }
    });
  }
};

// Calls load(boxes, stage, barrier, work) for each step, once its stage is free.
template <class Load> DEVICE void fill_stages(const Arguments& p, Load load) {
  Ring ring;
  for (Work work(p); work.advance();) {
    const Place place = work.place();
    wait_for_previous_kernel();
    _Pragma("unroll 1") for (int step = work.first_step; step < work.end_step; step++, ring.advance()) {
      ring.empty().wait(ring.parity ^ 1);
      load(Boxes{p, place, step}, ring.start(), ring.full(), work);
    }
  }
  let_next_kernel_start();
  // A block must not exit while another's release is on its way to it.
  _Pragma("unroll 1") for (int i = 0; gridDim.x > 1 && i < STAGES; i++, ring.advance()) ring.empty().wait(ring.parity ^ 1);
}

DEVICE void load_codes(Boxes boxes, u32 stage, Barrier full, const Work& work) {
  const Arguments& p = boxes.p;
  full.expect(SEGMENTS * SEGMENT_COLUMNS * CODE_LINE);
  boxes.of_codes(work.rank_m(), [&](const TensorMap& map, Coordinates at, u32 offset) {
    if (p.cluster_m > 1) tma_multicast<3>(stage + offset, map, at, full, 3 << 2 * work.rank_n());
    else if (p.b_is_read_once) tma_load_once<3>(stage + offset, map, at, full);
    else tma_load<3>(stage + offset, map, at, full);
  });
}

DEVICE void load_rows(Boxes boxes, u32 stage, Barrier full, const Work& work) {
  const Arguments& p = boxes.p;
  const int skipped = work.rank_n() * TILE_M / 2;
  full.expect(A_BOXES * p.a_rows * 128);
  UNROLL for (int box = 0; box < A_BOXES; box++) {
    const int k = boxes.step * TILE_K + box * (TILE_K / A_BOXES);
    const Coordinates at = {{k, boxes.place.row + skipped, boxes.place.outer[0] * p.a_is_batched}};
    const u32 to = stage + box * A_BOX_BYTES + skipped * 128;
    if (p.cluster_n > 1) tma_multicast<3>(to, p.a[0], at, full, (1 | 1 << p.cluster_m) << work.rank_m());
    else tma_load<3>(to, p.a[0], at, full);
  }
}

DEVICE void load_numbers(Boxes boxes, u32 stage, Barrier full, const Work& work) {
  const Arguments& p = boxes.p;
  const bool is_last = boxes.step + 1 == work.end_step, has_totals = needs_totals(work, boxes.step);
  u32 bytes = ROUNDS * ((1 + is_last) * ROW_NUMBERS + has_totals * TILE_M * STEPS_OF_TOTALS) * sizeof(float);
  each_plane([&](auto plane) { bytes += SEGMENTS * plane_box_bytes<decltype(plane)>; });
  full.expect(bytes);
  boxes.of_planes([&](const TensorMap& map, Coordinates at, u32 offset) { tma_load<3>(stage + offset, map, at, full); });
  if (!ROUNDS) return;
  const int row = boxes.place.row, matrix = boxes.place.outer[0] * p.a_is_batched;
  tma_load<3>(stage + RATIOS_AT, p.a[ROUNDS], {{row & ~3, boxes.step, matrix}}, full);
  if (is_last) tma_load<3>(stage + ROW_SCALES_AT, p.a[ROUNDS], {{row & ~3, p.steps, matrix}}, full);
  if (has_totals) tma_load<3>(stage + TOTALS_AT, p.a[2 * ROUNDS], {{boxes.step & -STEPS_OF_TOTALS, row, matrix}}, full);
}

// L2 is coherent, so this is safe while the previous kernel still runs, even if it writes the weights.
DEVICE void prefetch_first_steps(const Arguments& p) {
  const auto prefetch = [](const TensorMap& map, Coordinates at, u32) { tma_prefetch<3>(map, at); };
  int left = p.prefetch_steps;
  for (Work work(p); left > 0 && work.advance();) {
    const Place place = work.place();
    _Pragma("unroll 1") for (int step = work.first_step; step < work.end_step && left > 0; step++, left--) {
      Boxes{p, place, step}.of_codes(work.rank_m(), prefetch);
      Boxes{p, place, step}.of_planes(prefetch);
    }
  }
}

DEVICE void produce(const Arguments& p, int warp) {
  if (warp == 0) fill_stages(p, [](auto&&... step) { load_codes(step...); });
  if (warp == 1) fill_stages(p, [](auto&&... step) { load_rows(step...); });
  if (warp == 2) fill_stages(p, [](auto&&... step) { load_numbers(step...); });
  if (warp == 3 && GROUPING == UNGROUPED) prefetch_first_steps(p);
}

// One lane of each of four warps.
DEVICE void set_up(const Arguments& p, int warp) {
  Ring ring;
  UNROLL for (int i = 0; i < STAGES; i++, ring.advance()) {
    if (warp == 0) ring.empty().initialise(TILE_WARPS * gridDim.x);
    if (warp == 1) ring.full().initialise(PRODUCERS);
  }
  if (warp < 2) publish_barriers();
  if (warp == 2) UNROLL for (int plane = 0; plane < PLANES; plane++) prefetch_map(p.planes[plane]);
  if (warp == 3) prefetch_map(p.codes), prefetch_map(p.a[0]);
}
