// The main loop for a 16-bit `a`. One batch of slices is decoded while the tensor cores multiply the one before.
#include "generated_wgmma.cuh"
#include "stages.cuh"

constexpr int SLICES = TILE_K / SLICE, BATCH = SLICES == 4 ? 2 : 4;
constexpr int BLOCKS = numbers_in_a_step<Scales>;
static_assert(SLABS == 1);

// For each block of the stage, and each of the thread's two columns. The four lanes of a quad have the same
// columns, so they share the work where there is much of it.
DEVICE void load_decoders(const Levels& levels, Columns columns, u32 stage, int lane, Decoder<Term> (&decoders)[2 * BLOCKS]) {
  constexpr int TOGETHER = BLOCKS < 4 || (HAS_TABLE && METHOD == IN_FLOAT32) ? 1 : 4;  // a table has shuffles enough
  UNROLL for (int first = 0; first < 2 * BLOCKS; first += TOGETHER) {
    const u32 i = first + u32(lane) % TOGETHER;
    const auto own = Decoder<Term>::of(columns.numbers(levels, stage, lane, i % 2, i / 2 * (TILE_K / BLOCKS)));
    UNROLL for (int j = 0; j < TOGETHER; j++) decoders[first + j] = TOGETHER == 1 ? own : own.from_quad(j);
  }
}

// A stage is released once its products are done. That also shows that the loads from it have arrived.
DEVICE void multiply(Sums& sums, Ring& ring, const Work& work, const Place&, int warp, int lane) {
  const float table_entry = work.p.levels.entry_of_lane();
  const Columns columns = Columns::of(warp, 0);
  u32 fragments[2][BATCH][4] = {};
  Barrier previous = ring.empty();
  _Pragma("unroll 1") for (int step = 0; step < work.steps(); step++) {
    ring.full().wait(ring.parity);
    u32 words[RUNS][2];
    Decoder<Term> decoders[2 * BLOCKS];
    columns.load_codes(ring.start(), lane, words);
    load_decoders(work.p.levels, columns, ring.start(), lane, decoders);
    UNROLL for (int batch = 0; batch < SLICES / BATCH; batch++) {
      auto& own = fragments[batch % 2];
      UNROLL for (int i = 0; i < BATCH * 4; i++) {
        const int slice = batch * BATCH + i / 4, c = i % 2;
        const Decoder<Term>& decoder = decoders[slice / (SLICES / BLOCKS) * 2 + c];
        own[i / 4][i % 4] = decoder.pair(words[slice / HALVES][c], slice % HALVES, i / 2 % 2, table_entry);
      }
      pin(own);
      wgmma_fence();
      UNROLL for (int j = 0; j < BATCH; j++) wgmma(sums[0], own[j], ring.descriptor(batch * BATCH + j), true);
      wgmma_commit();
      wgmma_wait<1>();
      pin(fragments[1 - batch % 2]);  // keeps those registers from being reused while wgmma reads them
      if (batch == 0) release(previous, lane, step > 0);
    }
    previous = ring.empty();
    ring.advance();
  }
  wgmma_wait<0>();
  pin(sums), pin(fragments);
  release(previous, lane);
}
