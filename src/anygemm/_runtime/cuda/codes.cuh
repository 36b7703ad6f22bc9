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

// Arithmetic on pairs of 16-bit numbers is twice as fast, and serves codes of 4 bits where it is accurate enough.
enum Method { IN_FLOAT32, INTEGER_PAIRS, CENTRED_PAIRS, E2M1_PAIRS };

// Makes one block's weights in the 16-bit type T. A zeroed one makes zeros.
template <class T, bool IN_PAIRS = METHOD != IN_FLOAT32> struct Decoder {
  float slope, offset;

  static DEVICE Decoder of(BlockNumbers numbers) { return {numbers.slope(), numbers.offset()}; }

  DEVICE Decoder from_quad(int member) const {
    return {__shfl_sync(~0u, slope, member, 4), HAS_OFFSETS ? __shfl_sync(~0u, offset, member, 4) : offset};
  }

  // Terms 8h + 2q and the next of a slice, from word q of its run.
  DEVICE u32 pair(u32 word, int half, int h, float table_entry) const {
    return pack_pair<T>(fmaf(level_of(word, half, h, table_entry), slope, offset),
                        fmaf(level_of(word, half, h + 2, table_entry), slope, offset));
  }
};

template <class T> struct Decoder<T, true> {
  static constexpr bool IS_HALF = is_same<T, f16>, ADDS = METHOD == CENTRED_PAIRS || MINIMUMS >= 0;
  static constexpr float POWER = IS_HALF ? 1024 : 128;  // whose mantissa counts in ones
  static constexpr u32 POWERS = IS_HALF ? 0x64006400 : 0x43004300, ONES = IS_HALF ? 0x3c003c00 : 0x3f803f80;
  static constexpr u32 NOTHING = 0x80008000;  // adding -0 changes no number
  u32 shifts, slopes, addends;

  static DEVICE u32 twice(float x) { return pack_pair<T>(x, x); }

  static DEVICE Decoder of(BlockNumbers numbers) {
    const float slope = numbers.slope(), offset = numbers.offset();
    if constexpr (METHOD == CENTRED_PAIRS) {
      // Codes count from the one whose weight is nearest to zero, so that the rounded terms never cancel.
      const u32 shifts = twice(fmaf(__saturatef(__fdividef(offset, -15 * slope)), -15, -POWER));
      return {shifts, twice(slope), twice(fmaf(-POWER - widen(T{u16(shifts)}), slope, offset))};
    } else {
      return {twice(-POWER - numbers.zero), twice(slope), twice(numbers.minimum)};
    }
  }

  DEVICE Decoder from_quad(int member) const {
    const auto fetched = [&](u32 x, bool varies) { return varies ? __shfl_sync(~0u, x, member, 4) : x; };
    return {fetched(shifts, METHOD == CENTRED_PAIRS || ZEROS >= 0), fetched(slopes, true), fetched(addends, ADDS)};
  }

  DEVICE u32 levels(u32 word, int half, int h) const {
    if constexpr (METHOD == E2M1_PAIRS) {
      // One product puts a code's sign at the top, and its other bits astride the end of the exponent.
      const u32 spread = (word >> 8 * h & 0x000f000f << 4 * half) * (0x1040 >> 4 * half);
      return multiply_add_pairs<T>(spread & 0x81c081c0, 0x7e807e80, NOTHING);  // by 2^126
    } else {
      return multiply_add_pairs<T>(masked_into(word >> 8 * h + 4 * half, 0x000f000f, POWERS), ONES, shifts);
    }
  }

  DEVICE u32 pair(u32 word, int half, int h, float) const {
    return multiply_add_pairs<T>(levels(word, half, h), slopes, ADDS ? addends : NOTHING);
  }
};
