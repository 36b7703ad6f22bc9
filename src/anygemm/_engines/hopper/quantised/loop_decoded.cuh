// The main loop for a 16-bit `a`. One batch of slices is decoded while the tensor cores multiply the one before.
#include "generated_wgmma.cuh"
#include "stages.cuh"

constexpr int SLICES = TILE_K / SLICE, BATCH = SLICES == 4 || SLABS == 2 ? 2 : 4;
constexpr int BLOCKS = numbers_in_a_step<Scales>;

DEVICE void multiply(Sums& sums, Ring& ring, const Work& work, const Place&, int warp, int lane) {
  const float table_entry = work.p.levels.entry_of_lane();
  u32 fragments[2][SLABS][BATCH][4] = {};
  Barrier previous = ring.empty();
  _Pragma("unroll 1") for (int step = 0; step < work.steps(); step++) {
    ring.full().wait(ring.parity);
    u32 words[SLABS][RUNS][2];
    Decoder<Term> decoders[SLABS][BLOCKS][2];
    UNROLL for (int slab = 0; slab < SLABS; slab++) {
      const Columns columns = Columns::of(warp, slab);
      columns.load_codes(ring.start(), lane, words[slab]);
      UNROLL for (int i = 0; i < BLOCKS * 2; i++) {
        const BlockNumbers numbers = columns.numbers(work.p.levels, ring.start(), lane, i % 2, i / 2 * (TILE_K / BLOCKS));
        decoders[slab][i / 2][i % 2] = Decoder<Term>::of(numbers);
      }
    }
    UNROLL for (int batch = 0; batch < SLICES / BATCH; batch++) {
      auto& own = fragments[batch % 2];
      UNROLL for (int i = 0; i < SLABS * BATCH * 4; i++) {
        const int slab = i / (BATCH * 4), j = i / 4 % BATCH, slice = batch * BATCH + j, c = i % 2;
        const Decoder<Term>& decoder = decoders[slab][slice / (SLICES / BLOCKS)][c];
        own[slab][j][i % 4] = decoder.pair(words[slab][slice / HALVES][c], slice % HALVES, i / 2 % 2, table_entry);
      }
      pin(own);
      wgmma_fence();
      UNROLL for (int i = 0; i < BATCH * SLABS; i++) {
        wgmma(sums[i % SLABS], own[i % SLABS][i / SLABS], ring.descriptor(batch * BATCH + i / SLABS), true);
      }
      wgmma_commit();
      wgmma_wait<1>();
      pin(fragments[1 - batch % 2]);  // keeps those registers from being reused while wgmma read them
      if (batch == 0) release(previous, lane, step > 0);
    }
    previous = ring.empty();
    ring.advance();
  }
  wgmma_wait<0>();
  pin(sums), pin(fragments);
  release(previous, lane);
}
