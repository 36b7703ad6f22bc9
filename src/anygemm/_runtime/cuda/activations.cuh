// The graph's primitives. The float32 ones have no branches, so that they interleave across elements, and
// spend only the instructions that the outputs' precision can show.
#include "elements.cuh"

namespace op {

enum Accuracy {
  COARSE,  // bfloat16 and float8 outputs
  MEDIUM,  // float16 outputs
  FINE,
};

// Integers wrap. The rounding intrinsics keep the compiler from fusing as it sees fit.
template <class T> DEVICE auto as_unsigned(T x) {
  if constexpr (sizeof(T) == 8) return u64(x);
  else return u32(x);
}

template <class T> DEVICE T add(T x, T y) { return T(as_unsigned(x) + as_unsigned(y)); }
template <class T> DEVICE T sub(T x, T y) { return T(as_unsigned(x) - as_unsigned(y)); }
template <class T> DEVICE T mul(T x, T y) { return T(as_unsigned(x) * as_unsigned(y)); }
template <class T> DEVICE T neg(T x) { return sub(T(0), x); }
template <class T> DEVICE T abs(T x) { return x > T(0) || !is_signed<T> ? x : neg(x); }
template <class T> DEVICE T multiply_add(T x, T y, T z) { return add(mul(x, y), z); }
template <class T> DEVICE T maximum(T x, T y) { return x > y || x != x ? x : y; }
template <class T> DEVICE T minimum(T x, T y) { return x < y || x != x ? x : y; }

DEVICE float add(float x, float y) { return __fadd_rn(x, y); }
DEVICE float sub(float x, float y) { return __fsub_rn(x, y); }
DEVICE float mul(float x, float y) { return __fmul_rn(x, y); }
DEVICE float neg(float x) { return -x; }
DEVICE float abs(float x) { return fabsf(x); }
DEVICE float multiply_add(float x, float y, float z) { return __fmaf_rn(x, y, z); }

DEVICE double add(double x, double y) { return __dadd_rn(x, y); }
DEVICE double sub(double x, double y) { return __dsub_rn(x, y); }
DEVICE double mul(double x, double y) { return __dmul_rn(x, y); }
DEVICE double neg(double x) { return -x; }
DEVICE double abs(double x) { return fabs(x); }
DEVICE double multiply_add(double x, double y, double z) { return __fma_rn(x, y, z); }

#if __CUDA_ARCH__ >= 800
DEVICE float maximum(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

DEVICE float minimum(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
#endif

#define SPECIAL_FUNCTION(name, instruction)       \
  DEVICE float name(float x) {                    \
    asm(instruction " %0, %0;" : "+f"(x));        \
    return x;                                     \
  }
SPECIAL_FUNCTION(approximate_exp2, "ex2.approx.ftz.f32")
SPECIAL_FUNCTION(approximate_log2, "lg2.approx.f32")
SPECIAL_FUNCTION(approximate_reciprocal, "rcp.approx.ftz.f32")
SPECIAL_FUNCTION(approximate_sqrt, "sqrt.approx.f32")
SPECIAL_FUNCTION(approximate_tanh, "tanh.approx.f32")
#undef SPECIAL_FUNCTION

DEVICE float approximate_quotient(float x, float y) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// The compiler would turn `?:` into a branch round the longer side.
DEVICE float select(bool condition, float x, float y) {
  asm("{.reg .pred p; setp.ne.u32 p, %2, 0; selp.f32 %0, %0, %1, p;}" : "+f"(x) : "f"(y), "r"(u32(condition)));
  return x;
}

constexpr float LOG2_E = 1.44269504f, LN_2 = 0.693147181f, FLOAT_MAX = 3.40282347e38f;

// Coefficients come highest power first.
template <class... Rest> DEVICE float polynomial(float x, float first, float second, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return multiply_add(first, x, second);
  else return polynomial(x, multiply_add(first, x, second), rest...);
}

// One Newton step, which makes exact results exact. At zeros and infinities the estimate is right already.
DEVICE float refine(float estimate, float residual, float slope) {
  const float refined = multiply_add(residual, slope, estimate);
  return select(fabsf(refined) <= FLOAT_MAX & estimate != 0.0f, refined, estimate);
}

template <Accuracy ACCURACY> DEVICE float div(float x, float y) {
  const float quotient = approximate_quotient(x, y);
  if constexpr (ACCURACY != FINE) return quotient;
  else return refine(quotient, multiply_add(-quotient, y, x), approximate_reciprocal(y));
}

template <Accuracy ACCURACY> DEVICE float sqrt(float x) {
  const float root = approximate_sqrt(x);
  if constexpr (ACCURACY != FINE) return root;
  else return refine(root, multiply_add(-root, root, x), approximate_reciprocal(add(root, root)));
}

template <Accuracy ACCURACY> DEVICE float exp(float x) {
  return ACCURACY == FINE ? expf(x) : approximate_exp2(mul(x, LOG2_E));
}

template <Accuracy ACCURACY> DEVICE float log(float x) {
  return ACCURACY == FINE ? logf(x) : mul(approximate_log2(x), LN_2);
}

// The instructions for these are only right near zero.
template <Accuracy> DEVICE float sin(float x) { return sinf(x); }
template <Accuracy> DEVICE float cos(float x) { return cosf(x); }

// Not by way of the tanh instruction, whose absolute error x * sigmoid(x) would magnify.
template <Accuracy> DEVICE float sigmoid(float x) {
  return approximate_reciprocal(add(1.0f, approximate_exp2(mul(x, -LOG2_E))));
}

template <Accuracy ACCURACY> DEVICE float tanh(float x) {
  if constexpr (ACCURACY == COARSE) {
    return approximate_tanh(x);
  } else {
    const float growth = approximate_exp2(mul(x, 2 * LOG2_E));
    const float far = multiply_add(approximate_reciprocal(add(growth, 1.0f)), -2.0f, 1.0f);
    if constexpr (ACCURACY == MEDIUM) return far;
    const float square = mul(x, x);
    const float series = polynomial(square, 0.0164586119f, -0.0526840687f, 0.133209407f, -0.333329588f);
    return select(fabsf(x) < 0.55f, multiply_add(mul(series, square), x, x), far);
  }
}

// 1 - erf(|x|) is 2 to the power of a polynomial, fitted for the least absolute error: 2e-8 or 6e-7.
template <Accuracy ACCURACY> DEVICE float erf(float x) {
  const float size = fabsf(x);
  if constexpr (ACCURACY == FINE) {
    const float slope = polynomial(size, -4.53606772e-05f, 0.000445522193f, -0.00148948131f, -0.00077457563f,
                                   0.0282536428f, -0.148481607f, -0.918416381f, -1.62790859f);
    const float series = mul(x, multiply_add(mul(x, x), -0.376126389f, 1.12837917f));  // the difference cancels near 0
    return select(size < 0.05f, series, copysignf(sub(1.0f, approximate_exp2(mul(slope, size))), x));
  } else {
    const float slope = polynomial(size, -0.00294410274f, 0.0295898598f, -0.148665428f, -0.918509424f,
                                   -1.62788904f);
    return copysignf(sub(1.0f, approximate_exp2(mul(slope, size))), x);
  }
}

// gelu(x) = max(x, 0) - |x| Phi(-|x|), and log2 Phi is nearly a polynomial. The fits' errors in gelu are
// 1e-4, 1e-5 and 1.3e-7. The clamp keeps infinity from meeting zero, and each fit where it is tiny.
template <Accuracy ACCURACY> DEVICE float gelu(float x) {
  const float size = fminf(fabsf(x), ACCURACY == MEDIUM ? 12.0f : 16.0f);
  float log2_tail;
  if constexpr (ACCURACY == COARSE) {
    log2_tail = polynomial(size, -0.0287245996f, -0.484835565f, -1.1433326f, -1.0f);
  } else if constexpr (ACCURACY == MEDIUM) {
    log2_tail = polynomial(size, 0.00431831647f, -0.0465109833f, -0.46376124f, -1.15009534f, -1.0f);
  } else {
    log2_tail = polynomial(size, 2.65735052e-05f, -0.000711012923f, 0.00788567681f, -0.0531052165f,
                           -0.459001839f, -1.1511277f, -1.0f);
  }
  return multiply_add(-size, approximate_exp2(log2_tail), maximum(x, 0.0f));
}

DEVICE double div(double x, double y) { return x / y; }
DEVICE double sqrt(double x) { return ::sqrt(x); }
DEVICE double exp(double x) { return ::exp(x); }
DEVICE double log(double x) { return ::log(x); }
DEVICE double sin(double x) { return ::sin(x); }
DEVICE double cos(double x) { return ::cos(x); }
DEVICE double tanh(double x) { return ::tanh(x); }
DEVICE double erf(double x) { return ::erf(x); }
DEVICE double sigmoid(double x) { return 1.0 / add(1.0, ::exp(-x)); }

DEVICE double gelu(double x) {
  const double bounded = maximum(x, -40.0);
  return mul(mul(0.5, bounded), erfc(mul(bounded, -0.70710678118654752)));
}

}  // namespace op
