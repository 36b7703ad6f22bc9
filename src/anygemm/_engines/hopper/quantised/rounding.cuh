// Rounds `a` to 8 bits, as rounded.cuh describes, and puts each slice in the order of the codes.
// A thread block takes a row, and a team of eight neighbouring threads takes each 128 terms.
#include "generated_constants.cuh"
#include "indexing.cuh"
#include "pack.cuh"
#include "rounded.cuh"

constexpr int TERMS = 16, TEAM = 8;  // a thread takes HELD runs of TERMS at a time
constexpr float LARGEST = is_same<Term, e4m3> ? 448 : 127;

// e4m3 has an exponent of its own, so a block that is not much smaller than its row loses next to nothing by taking
// the row's scale. That spares the main loop half of its arithmetic.
constexpr float LEAST_SHARING_RATIO = is_same<Term, e4m3> ? 0x1p-7f : 1;

// The axes are the matrices, their rows, and the blocks of a row.
struct Parameters {
  View<3> a, rounded, ratios, totals;
  i64 m, k, blocks;
};

using Terms = Pack<A, TERMS>;

DEVICE Terms load_terms(const Parameters& p, const char* row, int first) {
  const char* from = row + i64(first) * sizeof(A);
  const int left = int(p.k) - first;
  const Terms whole = left >= TERMS ? Terms::load(from) : Terms{};
  return IS_RAGGED && left > 0 && left < TERMS ? Terms::gather(from, sizeof(A), 0, left) : whole;
}

// The bits of the largest magnitude. As an integer, NaN is the largest, and so reaches the row's scale.
DEVICE u32 peak_of(const Terms& terms) {
  u32 peak = 0;
  UNROLL for (int i = 0; i < Terms::WORDS; i++) {
    peak = sizeof(A) == 2 ? __vmaxu2(peak, terms.words[i] & 0x7fff7fff) : max(peak, terms.words[i] & 0x7fffffff);
  }
  return sizeof(A) == 2 ? __float_as_uint(convert<float>(Pack<A, 1>{{max(peak >> 16, peak & 0xffff)}}[0])) : peak;
}

DEVICE float scale_for(u32 peak) {
  const float scale = __uint_as_float(peak) * (1 / LARGEST);
  return scale < 0x1p-126f ? 0x1p-126f : scale;
}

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

DEVICE void round_block(const Parameters& p, const Terms& terms, int first, float row_scale) {
  u32 peak = peak_of(terms);
  UNROLL for (int step = 1; step < TEAM; step *= 2) peak = max(peak, __shfl_xor_sync(~0u, peak, step));
  const float own_ratio = fmaxf(scale_for(peak) / row_scale, 0x1p-64f);
  const float ratio = peak == 0 || own_ratio >= LEAST_SHARING_RATIO ? 1 : own_ratio;
  const float inverse = __fdividef(1, ratio * row_scale);

  Pack<u32, 4> rounded = {};
  float total = 0;
  UNROLL for (int i = 0; i < TERMS / 2; i++) {
    const u32 pair = round_pair(convert<float>(terms[i]) * inverse, convert<float>(terms[i + 8]) * inverse, total);
    rounded.words[i / 2] |= pair << i % 2 * 16;
  }
  UNROLL for (int step = 1; HAS_OFFSETS && step < TEAM; step *= 2) total += __shfl_xor_sync(~0u, total, step);
  const i64 index[3] = {blockIdx.y, blockIdx.x, u32(first) / (TEAM * TERMS)};
  if (index[2] >= p.blocks) return;
  const int member = threadIdx.x % TEAM;
  rounded.store(p.rounded.at<2>(index) + first);
  if (member == 0) *reinterpret_cast<u32*>(p.ratios.at(index)) = __float_as_uint(ratio) ^ BITS_OF_ONE;
  if (member == 1 && HAS_OFFSETS) *reinterpret_cast<u32*>(p.totals.at(index)) = round_to_tf32(total * ratio);
}

extern "C" __global__ void __launch_bounds__(512, 2) KERNEL_NAME(const __grid_constant__ Parameters p) {
  __shared__ u32 peaks[32];
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (blockIdx.x >= p.m) return;
  const i64 index[3] = {blockIdx.y, blockIdx.x, p.blocks};
  const char* row = p.a.at<2>(index);
  const int lane = threadIdx.x % 32, own = threadIdx.x * TERMS, stride = blockDim.x * TERMS;

  // A long row is read twice, but for its end, which is still in registers.
  Terms terms[HELD];
  const auto load_from = [&](int start) {
    UNROLL for (int i = 0; i < HELD; i++) terms[i] = load_terms(p, row, start + i * stride + own);
  };
  u32 peak = 0;
  int start = 0;
  _Pragma("unroll 1") for (;; start += HELD * stride) {
    load_from(start);
    UNROLL for (const Terms& each : terms) peak = max(peak, peak_of(each));
    if (start + HELD * stride >= p.k) break;
  }
  peaks[threadIdx.x / 32] = __reduce_max_sync(~0u, peak);
  __syncthreads();
  const float row_scale = scale_for(__reduce_max_sync(~0u, lane < blockDim.x / 32 ? peaks[lane] : 0));
  if (threadIdx.x == 0) *reinterpret_cast<u32*>(p.ratios.at(index)) = __float_as_uint(row_scale) ^ BITS_OF_ONE;

  _Pragma("unroll 1") for (;; load_from(start)) {
    UNROLL for (int i = 0; i < HELD; i++) round_block(p, terms[i], start + i * stride + own, row_scale);
    if ((start -= HELD * stride) < 0) break;
  }
}
