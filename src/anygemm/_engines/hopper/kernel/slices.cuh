// What the main loops share. Each defines `multiply`, in which a warpgroup sums an item's steps into its
// registers, and calls issued() once the tensor cores have all of that work. A kernel includes one of them.
#include "generated_wgmma.cuh"
#include "ring.cuh"
#include "work.cuh"

constexpr int SLICES = TILE_K * sizeof(B) / 32;  // of K, one wgmma each

// For a warpgroup whose half of the tile lies past the last row: it leaves the tensor cores to the other.
DEVICE void stand_by(Ring& ring, const Work& work, int lane) {
  _Pragma("unroll 1") for (int step = 0; step < work.steps(); step++, ring.advance()) {
    ring.full().wait(ring.parity);
    __syncwarp();  // or the lanes that release could run a lap ahead, and leave the others waiting for ever
    release(ring.empty(), lane);
  }
}

// Where a warpgroup's rows of a, and the columns of b, start in a stage.
struct Origin { u32 row, column; };

// The descriptors of one stage.
struct Slices {
  u32 first_of_a, first_of_b, a_box;  // in units of 16 bytes

  DEVICE Slices(const Ring& ring, Origin origin) : a_box(ring.a_box_bytes / 16) {
    constexpr u32 WITHIN_BLOCK = 0x3ffff;  // in a cluster, an address also carries the block's rank
    const u32 stage = (ring.a() & WITHIN_BLOCK) / 16;
    first_of_a = stage + FactorA::offset(origin.row, 0, a_box) + (1 << 16);
    first_of_b = stage + FactorA::BOXES * a_box + origin.column * 8 + ((B_K_MAJOR ? 1 : B_BOX_BYTES / 16) << 16);
  }
  DEVICE u64 a(int slab, int slice) const {
    return matrix_descriptor<128>(first_of_a + FactorA::offset(64 * slab, slice, a_box));
  }
  DEVICE u64 b(int slice) const {
    return matrix_descriptor<B_LINE_BYTES>(first_of_b + FactorB::offset(0, slice, B_BOX_BYTES / 16));
  }
};
