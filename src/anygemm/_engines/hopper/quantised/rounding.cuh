// Rounds `a` to 8 bits, with a scale for each 128 terms of a row, and puts each slice in the order of the codes.
// It also gives each block's total, after rounding. Eight neighbouring threads take a block.
#include "generated_constants.cuh"
#include "indexing.cuh"
#include "pack.cuh"

constexpr int TERMS = 16, TEAM = 8;
constexpr float LARGEST = is_same<Term, e4m3> ? 448 : 127;

// The axes are the matrices, their rows, and the blocks of a row.
struct Parameters {
  View<3> a, rounded, scales, totals;
  Divisor blocks;
  i64 m, k;
};

// Two neighbouring bytes. `total` gains their values.
DEVICE u32 round_pair(float first, float second, float& total) {
  const u32 pair = stored_pair<Term>(first, second);
  if constexpr (!HAS_OFFSETS) return pair;
  if constexpr (is_same<Term, e4m3>) {
    const u32 halves = widen_e4m3_pair(pair);
    total += widen(f16{u16(halves)}) + widen(f16{u16(halves >> 16)});
  } else {
    total += i8(pair) + i8(pair >> 8);
  }
  return pair;
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ Parameters p) {
  let_next_kernel_start();
  const u64 team = (u64(blockIdx.x) * THREADS + threadIdx.x) / TEAM, row = p.blocks.quotient(team);
  const i64 index[3] = {blockIdx.y, i64(row), i64(team - row * p.blocks.size)};
  const int member = threadIdx.x % TEAM;
  const bool exists = row < p.m;
  const i64 left = exists ? p.k - (index[2] * TEAM + member) * TERMS : 0;
  const char* from = p.a.at(index) + member * TERMS * sizeof(A);
  wait_for_previous_kernel();
  using Terms = Pack<A, TERMS>;
  const Terms terms = left >= TERMS ? Terms::load(from) : Terms::gather(from, sizeof(A), 0, int(max(left, 0ll)));

  // As integers, NaN is the largest. It then reaches the row's results through the scale.
  u32 peak = 0;
  UNROLL for (int i = 0; i < TERMS; i++) peak = max(peak, __float_as_uint(convert<float>(terms[i])) & 0x7fffffff);
  UNROLL for (int step = 1; step < TEAM; step *= 2) peak = max(peak, __shfl_xor_sync(~0u, peak, step));
  const float unbounded = __uint_as_float(peak) * (1 / LARGEST);
  const float scale = unbounded < 0x1p-126f ? 0x1p-126f : unbounded, inverse = __frcp_rn(scale);

  Pack<u32, 4> rounded = {};
  float total = 0;
  UNROLL for (int i = 0; i < TERMS / 2; i++) {
    const u32 pair = round_pair(convert<float>(terms[i]) * inverse, convert<float>(terms[i + 8]) * inverse, total);
    rounded.words[i / 2] |= pair << i % 2 * 16;
  }
  UNROLL for (int step = 1; HAS_OFFSETS && step < TEAM; step *= 2) total += __shfl_xor_sync(~0u, total, step);
  if (!exists) return;
  rounded.store(p.rounded.at(index) + member * TERMS);
  if (member == 0) *reinterpret_cast<float*>(p.scales.at(index)) = scale;
  if (member == 1 && HAS_OFFSETS) *reinterpret_cast<float*>(p.totals.at(index)) = total * scale;
}
