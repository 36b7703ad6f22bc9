// The main loop for an `a` that is rounded to 8 bits. The tensor cores multiply it by the bare codes, one block of
// 128 terms at a time, and the ordinary units apply both scales while another warpgroup has the tensor cores.
//
// The weights' offsets add a second product, of one term for each block: the offset by the total of that block of `a`.
#include "generated_wgmma.cuh"
#include "producer.cuh"

constexpr int SLICES = TILE_K / 32, PIECE_ROWS = TILE_M / PIECES;

// Read as e4m3, a code of 4 bits is 2^-9 times itself.
constexpr float CODE_UNIT = is_same<Term, e4m3> && HALVES == 2 ? 512 : 1;

// sums[2c + r] gains offsets[c] times `total`, over the four lanes of a quad. The total goes in two pieces, as
// TF32 would cut it short.
DEVICE void add_offsets(float* sums, const float (&offsets)[2], float total) {
  const u32 high = __float_as_uint(total) & 0xffffe000, low = __float_as_uint(total - __uint_as_float(high));
  u32 rounded[2];
  UNROLL for (int c = 0; c < 2; c++) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded[c]) : "f"(offsets[c]));
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %4, %5}, {%6, %7}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(rounded[0]), "r"(rounded[1]), "r"(high), "r"(low));
}

DEVICE void multiply(Sums& sums, Ring& ring, const Work& work, const Place& place, int warp, int lane) {
  const u32 skipped_rows = GROUPING == UNGROUPED ? 0 : place.row % 4;
  float offsets[SLABS][2] = {};  // each lane of a quad keeps those of one step in four
  _Pragma("unroll 1") for (int step = work.first_step; step < work.end_step; step++, ring.advance()) {
    ring.full().wait(ring.parity);
    const u32 scales_of_a = ring.start() + SCALES_OF_A_AT + (skipped_rows + lane % 4 * 2) * sizeof(float);
    UNROLL for (int slab = 0; slab < SLABS; slab++) {
      const Columns columns = Columns::of(warp, slab);
      u32 words[RUNS][2], fragments[SLICES][4];
      columns.load_codes(ring.start(), lane, words);
      UNROLL for (int i = 0; i < SLICES * 4; i++) {
        const u32 word = words[i / 2 / HALVES][i % 2];
        fragments[i / 4][i % 4] = HALVES == 1 ? word : word >> i / 2 % 2 * 4 & 0x0f0f0f0f;
      }
      BlockSum partials[PIECES][PIECE_ROWS / 2];
      pin(fragments);
      wgmma_fence();
      UNROLL for (int piece = 0; piece < PIECES; piece++) {
        UNROLL for (int slice = 0; slice < SLICES; slice++) {
          wgmma(partials[piece], fragments[slice], ring.descriptor(slice, piece * PIECE_ROWS), slice > 0);
        }
        wgmma_commit();
      }
      float slopes[2];
      UNROLL for (int c = 0; c < 2; c++) {
        const BlockNumbers numbers = columns.numbers(work.p.levels, ring.start(), lane, c, 0);
        slopes[c] = numbers.slope() * CODE_UNIT;
        if (HAS_OFFSETS && lane % 4 == step % STEPS_OF_TOTALS) offsets[slab][c] = numbers.offset();
      }
      UNROLL for (int piece = 0; piece < PIECES; piece++) {
        if (piece + 1 < PIECES) wgmma_wait<1>();
        else wgmma_wait<0>(), pin(fragments);
        pin(partials[piece]);
        UNROLL for (int j = 0; j < PIECE_ROWS / 8; j++) {
          const int row = piece * PIECE_ROWS + 8 * j;
          const u32 at = scales_of_a + row * sizeof(float);
          const float2 scales = GROUPING == UNGROUPED ? shared_at<float2>(at) : float2{shared_at<float>(at), shared_at<float>(at + 4)};
          UNROLL for (int i = 0; i < 4; i++) {
            float& sum = sums[slab][row / 2 + i];
            sum = fmaf(float(partials[piece][4 * j + i]) * (i % 2 ? scales.y : scales.x), slopes[i / 2], sum);
            pin(sum);
          }
        }
      }
    }
    if (needs_totals(work, step)) {
      const u32 totals = ring.start() + TOTALS_OF_A_AT + (lane % 4 * ROW_NUMBERS + skipped_rows + lane / 4) * sizeof(float);
      UNROLL for (int row = 0; row < TILE_M; row += 8) {
        const float total = shared_at<float>(totals + row * sizeof(float));
        UNROLL for (int slab = 0; slab < SLABS; slab++) add_offsets(&sums[slab][row / 2], offsets[slab], total);
      }
      UNROLL for (int i = 0; i < SLABS * 2; i++) offsets[i / 2][i % 2] = 0;
      pin(sums);
    }
    __syncwarp();  // every lane has read the stage
    release(ring.empty(), lane);
  }
}
