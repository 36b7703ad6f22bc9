// What the product kernels share. `a` holds elements of type A and `b` of type B; both become Sum.
#include "activations.cuh"
#include "generated_constants.cuh"
#include "indexing.cuh"
#include "pack.cuh"

constexpr int BATCH_RANK = RANK - 2, ROW = RANK - 2, FACTOR_RANK = RANK + SUMMED_RANK;

struct Factors {
  View<FACTOR_RANK> a, b[PARTS];
  i64 m, n, k;

  // In bytes, from one row or column to the next.
  static DEVICE i64 down(const View<FACTOR_RANK>& view) { return view.strides[FACTOR_RANK - 2]; }
  static DEVICE i64 right(const View<FACTOR_RANK>& view) { return view.strides[FACTOR_RANK - 1]; }
};

template <class T> constexpr bool is_complex = false;
template <class T> constexpr bool is_complex<Complex<T>> = true;

namespace op {

template <class T> DEVICE Complex<T> add(Complex<T> x, Complex<T> y) {
  return {add(x.real, y.real), add(x.imaginary, y.imaginary)};
}

template <class T> DEVICE Complex<T> multiply_add(Complex<T> x, Complex<T> y, Complex<T> z) {
  return {multiply_add(-x.imaginary, y.imaginary, multiply_add(x.real, y.real, z.real)),
          multiply_add(x.imaginary, y.real, multiply_add(x.real, y.imaginary, z.imaginary))};
}

}  // namespace op

template <class To = Sum, class From> DEVICE To promoted(From x) {
  if constexpr (is_complex<To>) {
    using Real = decltype(To::real);
    if constexpr (is_complex<From>) return {Real(x.real), Real(x.imaginary)};
    else return {convert<Real>(x), Real(0)};
  } else {
    return convert<To>(x);
  }
}

template <class To = Sum, class T, int N> DEVICE To promoted(const Pack<T, N>& pack, int i) {
  if constexpr (is_same<T, i8> && is_same<To, float>) {
    // Conversion instructions are too slow to keep up with memory. This puts x + 128 in the mantissa of 2^23.
    const u32 biased = __byte_perm(pack.words[i / 4] ^ 0x80808080, 0x4b000000, 0x7440 + i % 4);
    return __uint_as_float(biased) - (8388608.0f + 128.0f);
  } else {
    return promoted<To>(pack[i]);
  }
}
