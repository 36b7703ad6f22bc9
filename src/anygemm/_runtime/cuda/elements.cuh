// Element types and the conversions between them, for sm_75 and later, with no CUDA headers.

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;

struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct e4m3 { u8 bits; };
struct e5m2 { u8 bits; };
template <class T> struct Complex { T real, imaginary; };
struct alignas(128) TensorMap { u64 opaque[16]; };

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_float8 = is_same<T, e4m3> || is_same<T, e5m2>;
template <class T> constexpr bool is_narrow_float = is_same<T, f16> || is_same<T, bf16> || is_float8<T>;
template <class T> constexpr bool is_float = is_same<T, float> || is_same<T, double>;
template <class T> constexpr bool is_signed = T(-1) < T(0);
template <class T> constexpr T highest = T(~0ull >> (64 - 8 * sizeof(T) + is_signed<T>));
template <class T> constexpr T lowest = is_signed<T> ? T(~highest<T>) : T(0);

// Dependent launch: a kernel may start while the one before it in the stream is still running.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE float widen(f16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

DEVICE float widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE float widen(e5m2 x) { return widen(f16{u16(x.bits << 8)}); }

#if __CUDA_ARCH__ >= 890
DEVICE u32 widen_e4m3_pair(u16 pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}
#endif

DEVICE float widen(e4m3 x) {
#if __CUDA_ARCH__ >= 890
  return widen(f16{u16(widen_e4m3_pair(x.bits))});
#else
  const u32 magnitude = x.bits & 0x7f;
  const u16 scaled = (x.bits & 0x80) << 8 | (magnitude == 0x7f ? 0x7fff : magnitude << 7);
  return widen(f16{scaled}) * 256.0f;  // the exponent biases differ by 8
#endif
}

// As a C cast: integers wrap, and bool is "not zero".
template <class To, class From> DEVICE To convert(From x) {
  if constexpr (is_same<To, From>) return x;
  else if constexpr (is_narrow_float<From>) return To(widen(x));
  else return To(x);
}

// For GPUs with no instruction for it. Rounds half to even, and saturates at the encoding LARGEST.
template <int MANTISSA, int BIAS, u32 LARGEST> DEVICE u32 round_to_float8(float x) {
  constexpr int DROPPED = 23 - MANTISSA;
  const u32 bits = __float_as_uint(x) & 0x7fffffff;
  const u32 rounded = (bits + (1 << DROPPED - 1) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
  const u32 normal = rounded - (127 - BIAS << MANTISSA);
  const u32 subnormal = __float2uint_rn(fabsf(x) * float(1 << BIAS - 1 + MANTISSA));
  const u32 magnitude = bits < (128 - BIAS << 23) ? subnormal : min(normal, LARGEST);
  return x != x ? 0x7f : __float_as_uint(x) >> 31 << 7 | magnitude;
}

DEVICE u32 round_to_bf16(float x) {
  const u32 bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Two floats rounded to a 16-bit or 8-bit float type, `first` in the lowest bits.
template <class To> DEVICE u32 pack_pair(float first, float second) {
  static_assert(is_narrow_float<To>);
  if constexpr (is_float8<To>) {
#if __CUDA_ARCH__ >= 890
    u16 pair;
    if constexpr (is_same<To, e4m3>) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
    }
    return pair;
#else
    if constexpr (is_same<To, e4m3>) {
      return round_to_float8<3, 7, 0x7e>(first) | round_to_float8<3, 7, 0x7e>(second) << 8;
    } else {
      return round_to_float8<2, 15, 0x7b>(first) | round_to_float8<2, 15, 0x7b>(second) << 8;
    }
#endif
  } else {
    u32 pair;
#if __CUDA_ARCH__ >= 800
    if constexpr (is_same<To, f16>) {
      asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    }
#else
    if constexpr (is_same<To, f16>) {
      asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
          : "=r"(pair) : "f"(first), "f"(second));
    } else {
      pair = round_to_bf16(first) | round_to_bf16(second) << 16;
    }
#endif
    return pair;
  }
}

// An inexact result gets an odd last bit, so that rounding it again equals rounding `x` once.
template <class From> DEVICE float round_to_odd(From x) {
  if constexpr (is_same<From, float> || sizeof(From) <= 2) {
    return convert<float>(x);
  } else {
    float truncated;
    if constexpr (is_same<From, double>) truncated = __double2float_rz(x);
    else if constexpr (is_signed<From>) truncated = __ll2float_rz(x);
    else truncated = __ull2float_rz(x);
    return __uint_as_float(__float_as_uint(truncated) | (From(truncated) != x));
  }
}

template <class To, class From> DEVICE To saturate(From x) {
  if constexpr (is_signed<From>) {
    if (x < 0) return i64(x) < i64(lowest<To>) ? lowest<To> : To(x);
  }
  return u64(x) > u64(highest<To>) ? highest<To> : To(x);
}

// The hardware saturates, but what it makes of NaN depends on the types.
template <class To, class From> DEVICE To round_to_integer(From x) {
  x = x != x ? From(0) : x;
  if constexpr (is_same<From, float>) {
    if constexpr (is_same<To, u64>) return __float2ull_rn(x);
    else if constexpr (is_same<To, i64>) return __float2ll_rn(x);
    else if constexpr (is_same<To, u32>) return __float2uint_rn(x);
    else return min(max(__float2int_rn(x), i32(lowest<To>)), i32(highest<To>));
  } else {
    if constexpr (is_same<To, u64>) return __double2ull_rn(x);
    else return saturate<To>(__double2ll_rn(x));
  }
}

// A result as it is stored: rounded once, half to even; integers and float8 saturate.
template <class To, class From> DEVICE To stored(From x) {
  if constexpr (is_same<To, From> || is_same<To, bool> || is_float<To>) return convert<To>(x);
  else if constexpr (is_narrow_float<To>) return {decltype(To::bits)(pack_pair<To>(round_to_odd(x), 0.0f))};
  else if constexpr (is_float<From>) return round_to_integer<To>(x);
  else if constexpr (is_same<From, bool>) return To(x);
  else return saturate<To>(x);
}

// `stored` for two neighbours of one or two bytes each, `first` in the lowest bits.
template <class To, class From> DEVICE u32 stored_pair(From first, From second) {
  static_assert(sizeof(To) <= 2);
  if constexpr (is_narrow_float<To>) {
    return pack_pair<To>(round_to_odd(first), round_to_odd(second));
  } else {
    constexpr u32 BITS = 8 * sizeof(To), MASK = (1 << BITS) - 1;
    return (u32(stored<To>(first)) & MASK) | (u32(stored<To>(second)) & MASK) << BITS;
  }
}
