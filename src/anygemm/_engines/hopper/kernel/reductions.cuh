// Ports that reduce a warpgroup's rows or columns. Each stores partial results for a second kernel to finish, so that
// there are no atomics and the order is fixed.
#include "ports.cuh"

template <class Reducer, class T> DEVICE T across_lanes(T value, int first_bit, int end_bit) {
  UNROLL for (int bit = first_bit; bit < end_bit; bit *= 2) {
    value = Reducer{}(value, T(__shfl_xor_sync(~0u, value, bit)));
  }
  return value;
}

// For a rare case, which the compiler would otherwise compute every time and then select.
DEVICE void keep_as_a_branch() { asm volatile(""); }

constexpr int ROW_VALUES = VALUES / 2;  // that a thread has of each of its two rows in a patch

// What the ports that reduce rows share. `Own` has begin(c, slab, half), take(c, patch, half, values) and
// end(c, slab, half, row), where `row` is -1 if there is nothing to store.
template <class Own, class Reducer, class Value> struct RowPort : Port {
  Value values[2][ROW_VALUES];

  // From the thread's first column in the patch.
  static DEVICE int distance(int j) { return j / 2 * 8 + j % 2; }

  // As a tree, which leaves the pipelines more to do at once.
  template <int FIRST = 0, int COUNT = ROW_VALUES> static DEVICE Value joined(const Value (&row)[ROW_VALUES]) {
    if constexpr (COUNT == 1) return row[FIRST];
    else return Reducer{}(joined<FIRST, COUNT / 2>(row), joined<FIRST + COUNT / 2, COUNT / 2>(row));
  }

  DEVICE Own& own() { return static_cast<Own&>(*this); }

  DEVICE void before_sums(const Context& c) {
    if (c.link.is_first) UNROLL for (int i = 0; i < 2 * SLABS; i++) own().begin(c, i / 2, i % 2);
  }
  DEVICE void put(const Context&, Patch, int i, Value value) { values[i / 2 % 2][i / 4 * 2 + i % 2] = value; }
  DEVICE void stage(const Context& c, Patch patch) {
    if (c.place.column + patch.column() + PATCH_N > c.p.n) {
      keep_as_a_branch();
      const int left = c.p.n - c.column(patch, 0);
      UNROLL for (int i = 0; i < VALUES; i++) {
        if (distance(i / 2) >= left) values[i % 2][i / 2] = Reducer::start();
      }
    }
    UNROLL for (int half = 0; half < 2; half++) own().take(c, patch, half, values[half]);
  }
  DEVICE void after_patches(const Context& c) {
    if (!c.link.is_last || c.link.slot < 0) return;
    UNROLL for (int i = 0; i < 2 * SLABS; i++) {
      const int row = c.row({i / 2}, i % 2 * 2);
      own().end(c, i / 2, i % 2, row < c.p.m ? row : -1);
    }
  }
};

#define ROW_PORT(Name) \
  template <class Reducer, class Value, int MEMORY, int MAP, int OFFSET> \
  struct Name : RowPort<Name<Reducer, Value, MEMORY, MAP, OFFSET>, Reducer, Value>

// The memory is (M, slots).
ROW_PORT(AlongRows) {
  Value running[SLABS][2];

  DEVICE void begin(const Context&, int slab, int half) { running[slab][half] = Reducer::start(); }
  DEVICE void take(const Context&, Patch patch, int half, const Value (&values)[ROW_VALUES]) {
    running[patch.slab][half] = Reducer{}(running[patch.slab][half], this->joined(values));
  }
  DEVICE void end(const Context& c, int slab, int half, int row) {
    const Value result = across_lanes<Reducer>(running[slab][half], 1, 4);
    if (c.lane % 4 == 0 && row >= 0) c.element<Value>(MEMORY, row, c.link.slot) = result;
  }
};

// In float32, with one exponential for each value. Its reducer is the maximum, and its memory is (M, slots).
ROW_PORT(LogSumExp) {
  float largest[SLABS][2], total[SLABS][2];  // of exp(value - largest)

  static DEVICE bool is_finite(float x) { return fabsf(x) < __int_as_float(0x7f800000); }
  static DEVICE float share(float x, float largest) {
    return op::approximate_exp2(op::mul(op::sub(x, is_finite(largest) ? largest : 0.0f), op::LOG2_E));
  }

  DEVICE void begin(const Context&, int slab, int half) { largest[slab][half] = Reducer::start(), total[slab][half] = 0; }
  DEVICE void take(const Context&, Patch patch, int half, const float (&values)[ROW_VALUES]) {
    const float before = largest[patch.slab][half], now = Reducer{}(before, this->joined(values));
    float sums[2] = {};
    UNROLL for (int j = 0; j < ROW_VALUES; j++) sums[j % 2] = op::add(sums[j % 2], share(values[j], now));
    total[patch.slab][half] = op::multiply_add(total[patch.slab][half], share(before, now), op::add(sums[0], sums[1]));
    largest[patch.slab][half] = now;
  }
  DEVICE void end(const Context& c, int slab, int half, int row) {
    const float overall = across_lanes<Reducer>(largest[slab][half], 1, 4);
    float sum = op::mul(total[slab][half], share(largest[slab][half], overall));
    UNROLL for (int bit = 1; bit < 4; bit *= 2) sum = op::add(sum, __shfl_xor_sync(~0u, sum, bit));
    if (c.lane % 4 == 0 && row >= 0) c.element<float>(MEMORY, row, c.link.slot) = is_finite(overall) ? op::add(overall, logf(sum)) : overall;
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
