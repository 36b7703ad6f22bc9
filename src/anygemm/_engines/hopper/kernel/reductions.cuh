// Ports that reduce a warpgroup's rows or columns. Each stores one partial result per tile, for a second
// kernel to finish, so that there are no atomics and the order is fixed.
#include "ports.cuh"

template <class Reducer, class T> DEVICE T across_lanes(T value, int first_bit, int end_bit) {
  UNROLL for (int bit = first_bit; bit < end_bit; bit *= 2) {
    value = Reducer{}(value, T(__shfl_xor_sync(~0u, value, bit)));
  }
  return value;
}

// The memory is (M, tiles along N).
template <class Reducer, class Value, int MEMORY, int, int> struct AlongRows : Port {
  Value running[SLABS][2];

  DEVICE void before_sums(const Context&) {
    UNROLL for (int slab = 0; slab < SLABS; slab++) {
      running[slab][0] = running[slab][1] = Reducer::start();
    }
  }
  DEVICE void put(const Context& c, Patch patch, int i, Value value) {
    Value& result = running[patch.slab][i / 2 % 2];
    if (c.column(patch, i) < c.p.n) result = Reducer{}(result, value);
  }
  DEVICE void after_patches(const Context& c) {
    UNROLL for (int slab = 0; slab < SLABS; slab++) {
      UNROLL for (int half = 0; half < 2; half++) {
        const Value result = across_lanes<Reducer>(running[slab][half], 1, 4);
        const int row = c.row({slab}, 2 * half);
        if (c.lane % 4 == 0 && row < c.p.m && c.place.column < c.p.n) {
          c.element<Value>(MEMORY, row, c.place.column / WIDTH) = result;
        }
      }
    }
  }
};

// The memory is (warpgroups along M, N). The four warps meet in the warpgroup's shared memory.
template <class Reducer, class Value, int MEMORY, int, int OFFSET> struct DownColumns : Port {
  Value running[VALUES / 2];

  static DEVICE Value& of_warp(const Context& c, int warp, int column) {
    return shared_at<Value>(c.group_memory() + OFFSET + (warp * WIDTH + column) * sizeof(Value));
  }
  DEVICE void put(const Context& c, Patch patch, int i, Value value) {
    Value& result = running[i / 4 * 2 + i % 2];
    value = c.row(patch, i) < c.p.m ? value : Reducer::start();
    result = patch.slab == 0 && i % 4 < 2 ? value : Reducer{}(result, value);
  }
  DEVICE void copy_out(const Context& c, Patch patch) {
    if (patch.slab < SLABS - 1) return;
    UNROLL for (int j = 0; j < VALUES / 2; j++) running[j] = across_lanes<Reducer>(running[j], 4, 32);
    if (c.lane < 4) {
      UNROLL for (int j = 0; j < VALUES / 2; j++) {
        of_warp(c, c.warp % 4, patch.column() + c.column_in_patch(j / 2 * 4 + j % 2)) = running[j];
      }
    }
  }
  DEVICE void after_patches(const Context& c) {
    const int columns = c.place.row < c.p.m ? min(WIDTH, c.p.n - c.place.column) : 0;
    for (int column = c.group_thread(); column < columns; column += 128) {
      Value result = of_warp(c, 0, column);
      UNROLL for (int warp = 1; warp < 4; warp++) result = Reducer{}(result, of_warp(c, warp, column));
      c.element<Value>(MEMORY, c.place.row / GROUP_ROWS, c.place.column + column) = result;
    }
  }
};
