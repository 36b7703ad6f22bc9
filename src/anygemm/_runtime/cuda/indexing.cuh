// Strided views and flat indices, all in 64 bits.
#include "elements.cuh"

// Division by multiplication (Granlund and Montgomery), for numerators below 2^63.
struct Divisor {
  u64 size, multiplier, shift;

  DEVICE u64 quotient(u64 x) const { return (__umul64hi(x, multiplier) + x) >> u32(shift); }
};

// Fills axes BEGIN to END of `index`. Whatever is too large for the others goes to the first.
template <int BEGIN, int END> DEVICE void unravel(u64 flat, const Divisor* sizes, i64* index) {
  UNROLL for (int axis = END - 1; axis > BEGIN; --axis) {
    const u64 rest = sizes[axis].quotient(flat);
    index[axis] = flat - rest * sizes[axis].size;
    flat = rest;
  }
  if constexpr (BEGIN < END) index[BEGIN] = flat;
}

template <int AXES> struct View {
  char* base;
  i64 strides[AXES];

  // The address at the first COUNT coordinates, the others being 0.
  template <int COUNT = AXES> DEVICE char* at(const i64* index) const {
    char* address = base;
    UNROLL for (int axis = 0; axis < COUNT; ++axis) address += index[axis] * strides[axis];
    return address;
  }
};

// A port is an operand or an output. Its description, Port<I>, is generated; operands come first.
template <int I> struct Port;

// How a port's neighbouring elements are reached.
enum Access {
  STRIDED,
  BROADCAST,
  ALIGNED,  // contiguous, and each chunk is aligned
  SHIFTED,  // a contiguous operand at any address: two aligned loads and a shift
};

union Number {
  double real;
  i64 integer;
};
