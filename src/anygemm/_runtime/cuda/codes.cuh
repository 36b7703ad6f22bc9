// Turns quantised weights into numbers, in registers. `Blocks` describes how they are arranged for tensor cores.
#include "generated_constants.cuh"

constexpr int SLICE = 16, RUN = 16;  // terms of one mma; bytes that hold HALVES slices of a column

// INDEX is -1 for a plane that the format lacks. SPAN weights of a column share each of its numbers.
template <int POSITION, class T, int WEIGHTS> struct Plane {
  using Type = T;
  static constexpr int INDEX = POSITION, SPAN = WEIGHTS;
};
using Scales = Plane<SCALES, ScalesType, BLOCK>;
using Zeros = Plane<ZEROS, ZerosType, BLOCK>;
using Minimums = Plane<MINIMUMS, MinimumsType, BLOCK>;
using SuperScales = Plane<SUPER_SCALES, SuperScalesType, SUPER_BLOCK>;
using SuperMinimums = Plane<SUPER_MINIMUMS, SuperMinimumsType, SUPER_BLOCK>;
using RowScales = Plane<ROW_SCALES, RowScalesType, WHOLE_ROW>;

template <class Visit, class First, class... Rest> DEVICE void each_of(Visit visit, First first, Rest... rest) {
  if constexpr (First::INDEX >= 0) visit(first);
  if constexpr (sizeof...(Rest) > 0) each_of(visit, rest...);
}

template <class Visit> DEVICE void each_plane(Visit visit) {
  each_of(visit, Scales{}, Zeros{}, Minimums{}, SuperScales{}, SuperMinimums{}, RowScales{});
}

struct Levels {
  float table[16], zero, padding;

  // A warp holds the table in one register, twice over.
  DEVICE float entry_of_lane() const { return HAS_TABLE ? table[threadIdx.x % 16] : 0.0f; }
};

DEVICE u32 masked_into(u32 bits, u32 mask, u32 rest) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(rest));  // (bits & mask) | rest
  return bits;
}

// The number that one code of a word stands for. With a table, the whole warp must call it.
// Conversion instructions cannot keep up with memory, so an integer goes into the mantissa of a power of two.
DEVICE float level_of(u32 word, int half, int byte, float table_entry) {
  const int shift = 8 * byte + 4 * half;
  if constexpr (HAS_TABLE) {
    return __shfl_sync(~0u, table_entry, word >> shift);
  } else if constexpr (HALVES == 2) {
    const u32 power = 150 - shift % 16 << 23;
    return __uint_as_float(masked_into(word >> shift / 16 * 16, 15 << shift % 16, power)) - __uint_as_float(power);
  } else if constexpr (is_same<Code, u8>) {
    return __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 | byte)) - 0x1p23f;
  } else {
#if __CUDA_ARCH__ >= 890
    return widen(f16{u16(widen_e4m3_pair(word >> byte / 2 * 16) >> byte % 2 * 16)});
#else
    return widen(e4m3{u8(word >> shift)});
#endif
  }
}

// What the codes of one block share. `read(plane)` gives that plane's number.
struct BlockNumbers {
  float scale, zero, minimum, of_row;

  template <class P, class Read> static DEVICE float number(Read read, float absent) {
    if constexpr (P::INDEX < 0) return absent;
    else return convert<float>(read(P{}));
  }

  template <class Read> DEVICE BlockNumbers(const Levels& levels, Read read)
      : scale(number<Scales>(read, 1) * number<SuperScales>(read, 1)), zero(number<Zeros>(read, levels.zero)),
        minimum(number<Minimums>(read, 0) * number<SuperMinimums>(read, 1)), of_row(number<RowScales>(read, 1)) {}

  // A weight is level * slope() + offset().
  DEVICE float slope() const { return scale * of_row; }
  DEVICE float offset() const { return HAS_OFFSETS ? fmaf(-scale, zero, minimum) * of_row : -0.0f; }
};

template <class T> DEVICE u32 multiply_add_pairs(u32 x, u32 y, u32 z) {
  if constexpr (is_same<T, f16>) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  return x;
}

// Makes one block's weights in the 16-bit type T. A zeroed one makes zeros.
template <class T, bool = DECODES_IN_PAIRS> struct Decoder {
  float slope, offset;

  static DEVICE Decoder of(BlockNumbers numbers) { return {numbers.slope(), numbers.offset()}; }

  // Terms 8h + 2q and the next of a slice, from word q of its run.
  DEVICE u32 pair(u32 word, int half, int h, float table_entry) const {
    return pack_pair<T>(fmaf(level_of(word, half, h, table_entry), slope, offset),
                        fmaf(level_of(word, half, h + 2, table_entry), slope, offset));
  }
};

// Twice as fast, for the formats of 4 bits that lose nothing by arithmetic in T.
template <class T> struct Decoder<T, true> {
  static constexpr bool IS_HALF = is_same<T, f16>;
  static constexpr float POWER = IS_HALF ? 1024 : 128;  // whose mantissa counts in ones
  static constexpr u32 POWERS = IS_HALF ? 0x64006400 : 0x43004300, ONES = IS_HALF ? 0x3c003c00 : 0x3f803f80;
  u32 shifts, slopes, minimums;

  static DEVICE u32 twice(float x) { return pack_pair<T>(x, x); }

  static DEVICE Decoder of(BlockNumbers numbers) {
    return {twice(-POWER - numbers.zero), twice(numbers.slope()), MINIMUMS < 0 ? 0 : twice(numbers.minimum)};
  }

  DEVICE u32 pair(u32 word, int half, int h, float) const {
    const u32 biased = masked_into(word >> 8 * h + 4 * half, 0x000f000f, POWERS);
    return multiply_add_pairs<T>(multiply_add_pairs<T>(biased, ONES, shifts), slopes, MINIMUMS < 0 ? 0x80008000 : minimums);
  }
};
