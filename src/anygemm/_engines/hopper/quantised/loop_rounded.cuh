// The main loop for an `a` that rounding.cuh has rounded to 8 bits. The tensor cores multiply it by the bare codes,
// one block of 128 terms at a time, and the ordinary units add each product to the sums, with its scales.
//
// The sums count in units of each row's scale until the last step. The weights' offsets add a second product, with
// one term for each block: the offset, times the total of that block of `a`.
#include "generated_wgmma.cuh"
#include "stages.cuh"

constexpr int SLICES = TILE_K / 32;

// Read as e4m3, a code of 4 bits is 2^-9 times itself.
constexpr float CODE_UNIT = is_same<Term, e4m3> && HALVES == 2 ? 512 : 1;

// A number for each row of the tile, which is kept as its difference in bits from 1.
struct RowFactors {
  u32 first;

  // Calls visit(i, factor) for each of the thread's sums in a slab.
  template <class Visit> DEVICE void for_each_sum(int lane, Visit visit) const {
    UNROLL for (int row = 0; row < TILE_M; row += 8) {
      const u32 at = first + (row + lane % 4 * 2) * sizeof(float);
      const uint2 bits = GROUPING == UNGROUPED ? shared_at<uint2>(at) : uint2{shared_at<u32>(at), shared_at<u32>(at + 4)};
      UNROLL for (int i = 0; i < 4; i++) visit(row / 2 + i, __uint_as_float((i % 2 ? bits.y : bits.x) ^ BITS_OF_ONE));
    }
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
  u32 words[RUNS][2], fragments[SLICES][4];

  DEVICE void load(const Ring& ring, Columns columns, int lane) {
    if constexpr (!READS_CODES_IN_PLACE) columns.load_codes(ring.start(), lane, words);
  }

  DEVICE void widen() {
    UNROLL for (int i = 0; !READS_CODES_IN_PLACE && i < SLICES * 4; i++) {
      const u32 word = words[i / 2 / HALVES][i % 2];
      fragments[i / 4][i % 4] = HALVES == 1 ? word : word >> i / 2 % 2 * 4 & 0x0f0f0f0f;
    }
    hold();
  }

  DEVICE void hold() { if constexpr (!READS_CODES_IN_PLACE) pin(fragments); }

  template <class Products> DEVICE void multiply(Products& products, const Ring& ring, int group, int slab) const {
    const u32 first = ring.in_units(CODES_AT + Columns::of(4 * group, slab).line() * CODE_LINE);
    wgmma_fence();
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
      const u64 rows = ring.descriptor(slice);
      if constexpr (READS_CODES_IN_PLACE) wgmma(products, matrix_descriptor<128>(first + 2 * slice), rows, slice > 0);
      else wgmma(products, fragments[slice], rows, slice > 0);
    }
    wgmma_commit();
  }
};

// In the order of a fragment: lane q of a quad keeps the offsets of steps q and q + 4, for its two columns.
using Offsets = u32[SLABS][4];

// The ordinary units add this product too. wgmma's operands cannot use the first 24 registers, and with three
// warpgroups there is room for the sums only if they can.
DEVICE void add_offsets(Sums& sums, Offsets& offsets, const Ring& ring) {
  UNROLL for (int i = 0; i < SLABS * 4; i++) offsets[i / 4][i % 4] = round_to_tf32(__uint_as_float(offsets[i / 4][i % 4]));
  pin(offsets);
  UNROLL for (int slab = 0; slab < SLABS; slab++) {
    float products[TILE_M / 2];
    wgmma_fence();
    wgmma_tf32(products, offsets[slab], matrix_descriptor<32>(ring.in_units(TOTALS_AT)), false);
    wgmma_commit();
    wgmma_wait<0>();
    pin(products);
    UNROLL for (int i = 0; i < TILE_M / 2; i++) sums[slab][i ^ SWAP] += products[i];
    pin(sums[slab]);
  }
  pin(sums), pin(offsets);
  UNROLL for (int i = 0; i < SLABS * 4; i++) offsets[i / 4][i % 4] = 0;
}

DEVICE void multiply(Sums& sums, Ring& ring, const Work& work, const Place& place, int warp, int lane) {
  const u32 skipped = GROUPING == UNGROUPED ? 0 : place.row % 4 * sizeof(float);
  Offsets offsets = {};
  Weights weights;
  ring.full().wait(ring.parity);
  weights.load(ring, Columns::of(warp, 0), lane);
  _Pragma("unroll 1") for (u32 step = work.first_step; step < work.end_step; step++) {
    const Ring stage = ring;
    const bool is_last = step + 1 == work.end_step, has_totals = needs_totals(work, step);
    bool has_ratios, reads_on;
    UNROLL for (int slab = 0; slab < SLABS; slab++) {
      BlockSum products[TILE_M / 2];
      weights.widen();
      if constexpr (TAKES_TURNS) sync_threads(TURN_BARRIER + warp / 4, 256);
      weights.multiply(products, stage, warp / 4, slab);
      if constexpr (TAKES_TURNS) signal_threads(TURN_BARRIER + 1 - warp / 4, 256);

      // While the tensor cores work
      float slopes[2];
      UNROLL for (int c = 0; c < 2; c++) {
        const BlockNumbers numbers = Columns::of(warp, slab).numbers(work.p.levels, stage.start(), lane, c, 0);
        slopes[c] = numbers.slope() * CODE_UNIT;
        UNROLL for (int late = 0; late < 2; late++) {
          const bool keeps = HAS_OFFSETS && step % STEPS_OF_TOTALS == lane % 4 + 4 * late;
          offsets[slab][2 * late + c] = keeps ? __float_as_uint(numbers.offset()) : offsets[slab][2 * late + c];
        }
      }
      pin(slopes);
      if (slab == 0) has_ratios = !is_same<Term, e4m3> || !are_all_one(stage.start() + RATIOS_AT, lane);
      if (slab == SLABS - 1) {
        reads_on = has_ratios || has_totals || is_last;
        finish_reading();
        ring.advance();
      }
      wgmma_wait<0>();
      pin(products), weights.hold();

      if (slab == SLABS - 1) release(stage.empty(), lane, !reads_on);
      if (slab < SLABS - 1) {
        weights.load(stage, Columns::of(warp, slab + 1), lane);
      } else {
        if (!is_last) ring.full().wait(ring.parity);
        weights.load(ring, Columns::of(warp, 0), lane);  // after the last step, they go unused
      }
      const auto add = [&](int i, float ratio) {
        float& sum = sums[slab][i ^ SWAP];
        sum = fmaf(products[i] * ratio, slopes[i / 2 % 2], sum);
      };
      if (has_ratios) RowFactors{stage.start() + RATIOS_AT + skipped}.for_each_sum(lane, add);
      else UNROLL for (int i = 0; i < TILE_M / 2; i++) add(i, 1);
      pin(sums[slab]);
    }
    if (!reads_on) continue;
    if (has_totals) add_offsets(sums, offsets, stage);
    if (is_last) {
      RowFactors{stage.start() + ROW_SCALES_AT + skipped}.for_each_sum(lane, [&](int i, float scale) {
        UNROLL for (auto& slab : sums) slab[i ^ SWAP] *= scale;
      });
    }
    finish_reading();
    release(stage.empty(), lane);
  }
}
