// The main loop for 8-bit weights under 16-bit activations. The weights are `a`, and are widened in
// registers, which wgmma can take its first operand from.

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

// Elements k and k + 1 of a row of an 8-bit `a`.
DEVICE u32 load_pair(const Ring& ring, u32 row, u32 k) {
  if constexpr (A_K_MAJOR) {
    static_assert(TILE_K == 128);
    return shared_at<u16>(ring.a() + row * 128 + (k ^ row % 8 * 16));
  } else {
    const auto byte = [&](u32 line) { return shared_at<u8>(ring.a() + line * 128 + (row ^ line % 8 * 16)); };
    return byte(k) | byte(k + 1) << 8;
  }
}

template <class Issued> DEVICE void multiply(Sums& sums, Ring& ring, const Work& work, int row, int lane, Issued issued) {
  static_assert(SLABS == 1);
  const u32 thread_row = row + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4, thread_k = threadIdx.x % 4 * 2;
  _Pragma("unroll 1") for (int step = 0; step < work.steps(); step++) {
    const Slices slices(ring, row);
    ring.full().wait(ring.parity);
    u32 fragments[SLICES][4];
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
      UNROLL for (int i = 0; i < 4; i++) {
        const u32 pair = load_pair(ring, thread_row + i % 2 * 8, slice * 16 + i / 2 * 8 + thread_k);
        fragments[slice][i] = widen_pair<B, A>(pair);
      }
    }
    pin(fragments);
    wgmma_fence();
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
      wgmma(sums[0], fragments[slice], slices.b(slice), step > 0 || slice > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(sums);
    release(ring.empty(), lane);
    ring.advance();
  }
  issued();
}
