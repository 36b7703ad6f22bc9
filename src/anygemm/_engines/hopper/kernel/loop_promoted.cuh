// The main loop for float8 and split precision. The tensor cores truncate their sums, to about 13 bits for
// float8. So each step starts from zero, and is added by the ordinary units while the other warpgroup has
// the tensor cores.
#include "activations.cuh"
#include "slices.cuh"

template <class Issued>
DEVICE void multiply(Sums& sums, Ring& ring, const Work& work, Origin origin, int lane, Issued issued) {
  UNROLL for (int slab = 0; slab < SLABS; slab++) UNROLL for (int i = 0; i < TILE_N / 2; i++) sums[slab][i] = 0;
  Sum partial[TILE_N / 2];
  _Pragma("unroll 1") for (int step = work.first_step; step < work.end_step; step++) {
    // Each piece of a split number is stored 128 times as large as the one before, so that none underflows.
    const int per_term = work.p.steps_per_term;
    const Sum scale = !SPLIT_PRECISION || step >= 5 * per_term ? 1.0f : step >= 3 * per_term ? 0x1p-7f : 0x1p-14f;
    const Slices slices(ring, origin);
    ring.full().wait(ring.parity);
    UNROLL for (int slab = 0; slab < SLABS; slab++) {
      wgmma_fence();
      UNROLL for (int slice = 0; slice < SLICES; slice++) {
        wgmma(partial, slices.a(slab, slice), slices.b(slice), slice > 0);
      }
      wgmma_commit();
      wgmma_wait<0>();
      pin(partial);
      if (slab == SLABS - 1) release(ring.empty(), lane);
      UNROLL for (int i = 0; i < TILE_N / 2; i++) sums[slab][i] = op::multiply_add(partial[i], scale, sums[slab][i]);
      pin(sums[slab]);
    }
    ring.advance();
  }
  issued();
}
