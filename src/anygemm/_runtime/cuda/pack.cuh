// Neighbouring elements held as 32-bit words, so that they move in wide loads and stores.
#include "elements.cuh"

template <class To, class From> DEVICE To bit_cast(const From& from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T, int N> struct Pack {
  static constexpr int BYTES = N * sizeof(T), WORDS = (BYTES + 3) / 4;
  u32 words[WORDS];

  DEVICE T operator[](int i) const {
    const u32* word = words + i * sizeof(T) / 4;
    if constexpr (is_same<T, bool>) return u8(*word >> i % 4 * 8) != 0;
    else if constexpr (sizeof(T) == 1) return bit_cast<T>(u8(*word >> i % 4 * 8));
    else if constexpr (sizeof(T) == 2) return bit_cast<T>(u16(*word >> i % 2 * 16));
    else return bit_cast<T>(*word);
  }

  // The place must still be zero.
  DEVICE void fill(int i, T x) {
    u32* word = words + i * sizeof(T) / 4;
    if constexpr (sizeof(T) == 1) *word |= u32(bit_cast<u8>(x)) << i % 4 * 8;
    else if constexpr (sizeof(T) == 2) *word |= u32(bit_cast<u16>(x)) << i % 2 * 16;
    else memcpy(word, &x, sizeof(T));
  }

  // Elements `begin` to `end`, one at a time. The others are zero.
  static DEVICE Pack gather(const char* first, i64 stride, int begin = 0, int end = N) {
    T elements[N];
    UNROLL for (int i = 0; i < N; ++i) {
      elements[i] = i >= begin && i < end ? *reinterpret_cast<const T*>(first + i * stride) : T{};
    }
    Pack pack{};
    UNROLL for (int i = 0; i < N; ++i) pack.fill(i, elements[i]);
    return pack;
  }

  DEVICE void scatter(char* first, i64 stride, int begin, int end) const {
    UNROLL for (int i = 0; i < N; ++i) {
      if (i >= begin && i < end) *reinterpret_cast<T*>(first + i * stride) = (*this)[i];
    }
  }

  // For `load` and `store`, several elements must be aligned to their total size, or to 16 bytes.
  static DEVICE Pack load(const void* first) {
    if constexpr (N == 1) return gather(static_cast<const char*>(first), 0);
    else if constexpr (BYTES == 2) return {{*static_cast<const u16*>(first)}};
    else if constexpr (BYTES == 4) return {{*static_cast<const u32*>(first)}};
    else if constexpr (BYTES == 8) {
      const uint2 loaded = *static_cast<const uint2*>(first);
      return {{loaded.x, loaded.y}};
    } else {
      Pack pack;
      UNROLL for (int i = 0; i < WORDS; i += 4) {
        const uint4 loaded = static_cast<const uint4*>(first)[i / 4];
        pack.words[i] = loaded.x, pack.words[i + 1] = loaded.y;
        pack.words[i + 2] = loaded.z, pack.words[i + 3] = loaded.w;
      }
      return pack;
    }
  }

  DEVICE void store(void* first) const {
    if constexpr (N == 1) *static_cast<T*>(first) = (*this)[0];
    else if constexpr (BYTES == 2) *static_cast<u16*>(first) = words[0];
    else if constexpr (BYTES == 4) *static_cast<u32*>(first) = words[0];
    else if constexpr (BYTES == 8) *static_cast<uint2*>(first) = {words[0], words[1]};
    else {
      UNROLL for (int i = 0; i < WORDS; i += 4) {
        static_cast<uint4*>(first)[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
      }
    }
  }

  // What starts `skew` bytes into `low` and runs on into `high`. Registers cannot be indexed at run time,
  // so whole words move in steps of two and one.
  static DEVICE Pack straddling(const Pack& low, const Pack& high, u32 skew) {
    static_assert(BYTES % 4 == 0 && BYTES <= 16);
    u32 both[2 * WORDS];
    UNROLL for (int i = 0; i < WORDS; ++i) both[i] = low.words[i], both[WORDS + i] = high.words[i];
    UNROLL for (int step = WORDS / 2; step; step /= 2) {
      const u32 choice = skew & 4 * step ? 0x7654 : 0x3210;  // `?:` on the words costs three times as much
      UNROLL for (int i = 0; i < WORDS + step; ++i) both[i] = __byte_perm(both[i], both[i + step], choice);
    }
    Pack pack;
    UNROLL for (int i = 0; i < WORDS; ++i) {
      pack.words[i] = sizeof(T) >= 4 ? both[i] : __funnelshift_r(both[i], both[i + 1], 8 * skew);
    }
    return pack;
  }

  template <class From> static DEVICE Pack rounded(const From (&values)[N]) {
    Pack pack{};
    if constexpr (is_narrow_float<T> && N > 1) {
      UNROLL for (int i = 0; i < N; i += 2) {
        pack.words[i * sizeof(T) / 4] |= stored_pair<T>(values[i], values[i + 1]) << i * sizeof(T) % 4 * 8;
      }
    } else {
      UNROLL for (int i = 0; i < N; ++i) pack.fill(i, stored<T>(values[i]));
    }
    return pack;
  }
};
