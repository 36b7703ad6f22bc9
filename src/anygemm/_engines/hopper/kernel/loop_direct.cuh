// The plain main loop. Both operands come from shared memory, and one step is in flight behind the next.
#include "slices.cuh"

template <class Issued>
DEVICE void multiply(Sums& sums, Ring& ring, const Work& work, Origin origin, int lane, Issued issued) {
  Barrier previous = ring.empty();
  _Pragma("unroll 1") for (int step = 0; step < work.steps(); step++) {
    const Slices slices(ring, origin);
    ring.full().wait(ring.parity);
    wgmma_fence();
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
      UNROLL for (int slab = 0; slab < SLABS; slab++) {
        wgmma(sums[slab], slices.a(slab, slice), slices.b(slice), step > 0 || slice > 0);
      }
    }
    wgmma_commit();
    wgmma_wait<1>();
    release(previous, lane, step > 0);
    previous = ring.empty();
    ring.advance();
  }
  issued();
  wgmma_wait<0>();
  pin(sums);
  release(previous, lane);
}
