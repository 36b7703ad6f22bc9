// The main loop for 8-bit weights under 16-bit activations. The weights are `a`, and are widened in
// registers, which wgmma can take its first operand from.
#include "slices.cuh"

// Two 8-bit numbers as two 16-bit floats, exactly, and without the slow conversion unit where bits will do.
template <class To, class From> DEVICE u32 widen_pair(u32 bytes) {
  if constexpr (is_float8<From>) {
    const u32 halves = is_same<From, e4m3> ? widen_e4m3_pair(bytes) : __byte_perm(bytes, 0, 0x1404);
    if constexpr (is_same<To, f16>) return halves;
    else return pack_pair<To>(widen(f16{u16(halves)}), widen(f16{u16(halves >> 16)}));
  } else if constexpr (is_same<To, f16>) {
    // In the mantissa of 1024, a byte counts in ones.
    constexpr u32 SIGNS = is_signed<From> ? 0x00800080 : 0;
    return subtract_pairs<To>(__byte_perm(bytes, 0x64, 0x4140) ^ SIGNS, 0x64006400 | SIGNS);
  } else {
    // Seven bits fit the mantissa of 128. The eighth lands in the exponent, and turns a 128 into 256.
    const u32 spread = __byte_perm(bytes, 0x43, 0x4140), low = spread & 0xff7fff7f, high = spread & 0xff80ff80;
    if constexpr (is_signed<From>) return subtract_pairs<To>(low, high);
    else return subtract_pairs<To>(low, subtract_pairs<To>(0x43804380, high));
  }
}

// Where in a stage this thread's first element of `a` lies. Its others follow by constants and the swizzle.
DEVICE u32 first_element(u32 group_row) {
  static_assert(SLABS == 1 && TILE_M == 128 && TILE_K == 128);
  const u32 row = group_row + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4, k = threadIdx.x % 4 * 2;
  return swizzled<128>(A_K_MAJOR ? row * 128 + k : k * 128 + row);
}

// Register i of a slice holds two neighbours along K, 8 rows down if i is odd, and 8 further along from i = 2.
DEVICE u32 load_pair(u32 first, int slice, int i) {
  if constexpr (A_K_MAJOR) {
    return shared_at<u16>((first ^ slice * 16) + i % 2 * 1024 + i / 2 * 8);
  } else {
    const u32 offset = slice * 2048 + i / 2 * 1024 + i % 2 * 8;
    return shared_at<u8>(first + offset) | shared_at<u8>((first ^ 16) + 128 + offset) << 8;
  }
}

// Half of a step is converted while the tensor cores work on the half before.
template <class Issued>
DEVICE void multiply(Sums& sums, Ring& ring, const Work& work, Origin origin, int lane, Issued issued) {
  constexpr int HALF = SLICES / 2;
  const u32 first = first_element(origin.row);
  u32 fragments[2][HALF][4] = {};
  Barrier previous = ring.empty();
  _Pragma("unroll 1") for (int step = 0; step < work.steps(); step++) {
    const Slices slices(ring, origin);
    ring.full().wait(ring.parity);
    UNROLL for (int half = 0; half < 2; half++) {
      UNROLL for (int j = 0; j < HALF; j++) {
        UNROLL for (int i = 0; i < 4; i++) {
          fragments[half][j][i] = widen_pair<B, A>(load_pair(ring.a() + first, half * HALF + j, i));
        }
      }
      pin(fragments[half]);
      wgmma_wait<0>();
      if (half == 0) release(previous, lane, step > 0);
      pin(fragments[1 - half]);  // keeps those registers from being reused while wgmma reads them
      wgmma_fence();
      UNROLL for (int j = 0; j < HALF; j++) {
        wgmma(sums[0], fragments[half][j], slices.b(half * HALF + j), step > 0 || half > 0 || j > 0);
      }
      wgmma_commit();
    }
    previous = ring.empty();
    ring.advance();
  }
  issued();
  wgmma_wait<0>();
  pin(sums), pin(fragments[1]);
  release(previous, lane);
}
