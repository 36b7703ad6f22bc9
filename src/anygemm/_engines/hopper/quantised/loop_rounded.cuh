// The main loop for an `a` that rounding.cuh has rounded to 8 bits. The tensor cores multiply it by the bare codes,
// one block of 128 terms at a time, and the ordinary units add each product to the sums, with its scales.
//
// The sums count in units of each row's scale until the last step. The weights' offsets add a second product, with
// one term for each block: the offset, times the total of that block of `a`.
#include "generated_wgmma.cuh"
#include "stages.cuh"

// The rows are multiplied in pieces, so that one is added while the tensor cores work on the next.
constexpr int SLICES = TILE_K / 32, PIECE_ROWS = TILE_M / PIECES, BUFFERS = PIECES > 1 && PIECE_ROWS <= 64 ? 2 : 1;

// Read as e4m3, a code of 4 bits is 2^-9 times itself.
constexpr float CODE_UNIT = is_same<Term, e4m3> && HALVES == 2 ? 512 : 1;

// A number for each row of the tile, which is kept as its difference in bits from 1.
struct RowFactors {
  u32 first;

  // Of the thread's two rows in the eight from `row` on.
  DEVICE float2 at(int row, int lane) const {
    const u32 address = first + (row + lane % 4 * 2) * sizeof(float);
    const uint2 bits = GROUPING == UNGROUPED ? shared_at<uint2>(address) : uint2{shared_at<u32>(address), shared_at<u32>(address + 4)};
    return {__uint_as_float(bits.x ^ BITS_OF_ONE), __uint_as_float(bits.y ^ BITS_OF_ONE)};
  }
};

DEVICE bool are_all_one(u32 factors, int lane) {
  u32 differences = 0;
  UNROLL for (int first = 0; first < ROW_NUMBERS; first += 128) {
    const uint4 bits = shared_at<uint4>(factors + min(first + 4 * lane, ROW_NUMBERS - 4) * sizeof(float));
    differences |= bits.x | bits.y | bits.z | bits.w;
  }
  return !__any_sync(~0u, differences);
}

// The first operand of wgmma, for one slab.
struct Weights {
  u32 fragments[SLICES][4];
  u32 first;  // in units of 16 bytes

  DEVICE Weights(const Ring& ring, int warp, int lane, int slab) {
    if constexpr (READS_CODES_IN_PLACE) {
      first = ring.in_units(CODES_AT + Columns::of(warp / 4 * 4, slab).line() * CODE_LINE);
    } else {
      u32 words[RUNS][2];
      Columns::of(warp, slab).load_codes(ring.start(), lane, words);
      UNROLL for (int i = 0; i < SLICES * 4; i++) {
        const u32 word = words[i / 2 / HALVES][i % 2];
        fragments[i / 4][i % 4] = HALVES == 1 ? word : word >> i / 2 % 2 * 4 & 0x0f0f0f0f;
      }
      hold();
    }
  }

  DEVICE void hold() { if constexpr (!READS_CODES_IN_PLACE) pin(fragments); }

  template <class Products> DEVICE void multiply(Products& products, const Ring& ring, int piece) const {
    wgmma_fence();
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
      const u64 rows = ring.descriptor(slice, piece * PIECE_ROWS);
      if constexpr (READS_CODES_IN_PLACE) wgmma(products, matrix_descriptor<128>(first + 2 * slice), rows, slice > 0);
      else wgmma(products, fragments[slice], rows, slice > 0);
    }
    wgmma_commit();
  }
};

// In the order of a fragment: lane q of a quad keeps the offsets of steps q and q + 4, for its two columns.
using Offsets = u32[SLABS][4];

// With HAS_RATIOS, some row's block has a scale of its own, which costs a second operation on each sum.
template <bool HAS_RATIOS> DEVICE void multiply_step(Sums& sums, Offsets& offsets, const Ring& ring, const Levels& levels,
                                                     RowFactors ratios, u32 step, bool releases, int warp, int lane) {
  UNROLL for (int slab = 0; slab < SLABS; slab++) {
    Weights weights(ring, warp, lane, slab);
    BlockSum products[BUFFERS][PIECE_ROWS / 2];
    UNROLL for (int piece = 0; piece < BUFFERS; piece++) weights.multiply(products[piece], ring, piece);
    float slopes[2];
    UNROLL for (int c = 0; c < 2; c++) {
      const BlockNumbers numbers = Columns::of(warp, slab).numbers(levels, ring.start(), lane, c, 0);
      slopes[c] = numbers.slope() * CODE_UNIT;
      UNROLL for (int late = 0; late < 2; late++) {
        const bool keeps = HAS_OFFSETS && step % STEPS_OF_TOTALS == lane % 4 + 4 * late;
        offsets[slab][2 * late + c] = keeps ? __float_as_uint(numbers.offset()) : offsets[slab][2 * late + c];
      }
    }
    pin(slopes);
    UNROLL for (int piece = 0; piece < PIECES; piece++) {
      const bool ends_reading = !HAS_RATIOS && slab == SLABS - 1 && piece == PIECES - 1;
      if (ends_reading && EXPERIMENT != 2) finish_reading();
      if (piece + 1 < PIECES) wgmma_wait<BUFFERS - 1>();
      else wgmma_wait<0>(), weights.hold();
      if (ends_reading) release(ring.empty(), lane, releases);
      auto& own = products[piece % BUFFERS];
      pin(own);
      UNROLL for (int i = 0; i < (EXPERIMENT == 1 ? 4 : PIECE_ROWS / 2); i++) {
        const float2 pair = HAS_RATIOS ? ratios.at(piece * PIECE_ROWS + i / 4 * 8, lane) : float2{1, 1};
        float& sum = sums[slab][piece * PIECE_ROWS / 2 + i];
        sum = fmaf(float(own[i]) * (i % 2 ? pair.y : pair.x), slopes[i / 2 % 2], sum);
      }
      pin(sums[slab]);
      if (piece + BUFFERS < PIECES) weights.multiply(own, ring, piece + BUFFERS);
    }
  }
}

DEVICE void add_offsets(Sums& sums, Offsets& offsets, const Ring& ring) {
  UNROLL for (int i = 0; i < SLABS * 4; i++) offsets[i / 4][i % 4] = round_to_tf32(__uint_as_float(offsets[i / 4][i % 4]));
  pin(offsets);
  wgmma_fence();
  UNROLL for (int slab = 0; slab < SLABS; slab++) {
    wgmma_tf32(sums[slab], offsets[slab], matrix_descriptor<32>(ring.in_units(TOTALS_AT)), true);
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin(sums), pin(offsets);
  UNROLL for (int i = 0; i < SLABS * 4; i++) offsets[i / 4][i % 4] = 0;
}

DEVICE void multiply(Sums& sums, Ring& ring, const Work& work, const Place& place, int warp, int lane) {
  const u32 skipped = GROUPING == UNGROUPED ? 0 : place.row % 4 * sizeof(float);
  Offsets offsets = {};
  _Pragma("unroll 1") for (u32 step = work.first_step; step < work.end_step; step++, ring.advance()) {
    ring.full().wait(ring.parity);
    const RowFactors ratios = {ring.start() + RATIOS_AT + skipped};
    const bool is_last = step + 1 == work.end_step, has_totals = needs_totals(work, step);
    if (is_same<Term, e4m3> && (EXPERIMENT == 3 || are_all_one(ring.start() + RATIOS_AT, lane))) {
      multiply_step<false>(sums, offsets, ring, work.p.levels, ratios, step, !is_last && !has_totals, warp, lane);
      if (!is_last && !has_totals) continue;
    } else {
      multiply_step<true>(sums, offsets, ring, work.p.levels, ratios, step, false, warp, lane);
    }
    if (has_totals) add_offsets(sums, offsets, ring);
    if (is_last) {
      const RowFactors scales = {ring.start() + ROW_SCALES_AT + skipped};
      UNROLL for (int i = 0; i < SLABS * TILE_M / 2; i++) {
        const float2 pair = scales.at(i / SLABS / 4 * 8, lane);
        sums[i % SLABS][i / SLABS] *= i / SLABS % 2 ? pair.y : pair.x;
      }
    }
    finish_reading();
    release(ring.empty(), lane);
  }
}
