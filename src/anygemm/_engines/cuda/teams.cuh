// A block is divided into teams of 2^n lanes, each of which combines its lanes' values in a fixed order.
// With INTERLEAVED, neighbouring threads belong to neighbouring teams; otherwise to the same one.
#include "generated_constants.cuh"
#include "pack.cuh"

template <class T> DEVICE T shuffle_xor(T x, u32 mask) {
  Pack<T, 1> pack{};
  pack.fill(0, x);
  UNROLL for (u32& word : pack.words) word = __shfl_xor_sync(~0u, word, mask);
  return pack[0];
}

struct Teams {
  u32 lanes, count, lane, own;

  DEVICE explicit Teams(u32 log2_lanes) : lanes(1u << log2_lanes), count(THREADS >> log2_lanes) {
    lane = INTERLEAVED ? threadIdx.x * lanes / THREADS : threadIdx.x & lanes - 1;
    own = INTERLEAVED ? threadIdx.x & count - 1 : threadIdx.x >> log2_lanes;
  }

  // Combines within each warp, and leaves at most THREADS * N values in `shared`. A barrier must follow.
  template <class T, int N, class Combine> DEVICE void publish(T (&values)[N], T* shared, Combine combine) const {
    for (u32 mask = INTERLEAVED ? count : 1; mask < (INTERLEAVED ? 32 : min(lanes, 32)); mask *= 2) {
      UNROLL for (T& value : values) value = combine(value, shuffle_xor(value, mask));
    }
    if (INTERLEAVED ? threadIdx.x % 32 < count : lane % 32 == 0) {
      const u32 warp = INTERLEAVED ? min(lane, threadIdx.x / 32) : lane / 32;
      UNROLL for (int i = 0; i < N; ++i) shared[(warp * count + own) * N + i] = values[i];
    }
  }

  // Value i of team t, where `item` is t * N + i.
  template <int N, class T, class Combine> DEVICE T total(const T* shared, u32 item, Combine combine) const {
    const u32 warps = INTERLEAVED ? min(lanes, THREADS / 32) : (lanes + 31) / 32;
    T value = shared[item];
    _Pragma("unroll 4") for (u32 warp = 1; warp < warps; ++warp) {
      value = combine(value, shared[warp * count * N + item]);
    }
    return value;
  }
};
