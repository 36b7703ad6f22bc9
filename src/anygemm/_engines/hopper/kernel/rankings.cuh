// Ports for argmax, argmin and topk along rows, of values that have 32 bits. Their memory is (M, 2 * slots * K): the
// values of each slot's candidates, and then their columns.
#include "reductions.cuh"

// A candidate as one integer, which is larger for a better one: NaN, then the better value, then the lower column.
// 0 is an empty place.
template <class Reducer, class Value> struct Keys {
  static constexpr u32 SIGN = 1u << 31, FLIPPED = Reducer::LARGEST ? 0 : ~0u;

  static DEVICE u64 of(Value value, int column) {
    u32 rank;
    if constexpr (is_same<Value, float>) {
      const u32 bits = __float_as_uint(op::add(value, 0.0f));  // so that -0 ties with 0
      rank = value != value ? ~0u : bits ^ (bits & SIGN ? ~0u : SIGN) ^ FLIPPED;
    } else {
      rank = u32(value) ^ SIGN * is_signed<Value> ^ FLIPPED;
    }
    return u64(rank) << 32 | u32(~column);
  }

  static DEVICE u64 best_of_quad(u64 key) {
    UNROLL for (int bit = 1; bit < 4; bit *= 2) key = max(key, __shfl_xor_sync(~0u, key, bit));
    return key;
  }

  static DEVICE Value value_of(u64 key) {
    const u32 rank = u32(key >> 32) ^ FLIPPED;
    if constexpr (is_same<Value, float>) return __uint_as_float(rank ^ (rank & SIGN ? SIGN : ~0u));
    else return Value(rank ^ SIGN * is_signed<Value>);
  }

  static DEVICE void store(const Context& c, int memory, int row, int place, u64 key) {
    const int at = c.link.slot * Reducer::K + place;
    c.element<Value>(memory, row, at) = value_of(key);
    c.element<u32>(memory, row, c.p.slots * Reducer::K + at) = ~u32(key);
  }
};

template <class Value> DEVICE float one_if_equal(Value x, Value y) {
  float result = x == y;
  if constexpr (is_same<Value, float>) asm("set.eq.f32.f32 %0, %1, %2;" : "=f"(result) : "f"(x), "f"(y));
  return result;
}

// A column past N holds the worst value, so it loses to any true one by its position.
ROW_PORT(BestOfRow) {
  Value best[SLABS][2];
  int column[SLABS][2];

  DEVICE void begin(const Context& c, int slab, int half) {
    best[slab][half] = Reducer::start(), column[slab][half] = c.column({}, 0);
  }
  DEVICE void take(const Context& c, Patch patch, int half, const Value (&values)[ROW_VALUES]) {
    const Value found = this->joined(values), before = best[patch.slab][half];
    // Each value that equals it adds 2^-distance, so the sum's exponent tells the first. A chain of selections would
    // be slower, as they share a pipeline with the comparisons.
    float marks[2] = {};
    UNROLL for (int j = 0; j < ROW_VALUES; j++) {
      marks[j % 2] = fmaf(one_if_equal(values[j], found), __uint_as_float(127 - this->distance(j) << 23), marks[j % 2]);
    }
    int distance = 127 - (__float_as_uint(marks[0] + marks[1]) >> 23);
    bool wins = Reducer::LARGEST ? found > before : found < before;
    if (__any_sync(~0u, found != found)) {
      keep_as_a_branch();
      UNROLL for (int j = ROW_VALUES - 1; j >= 0; j--) distance = values[j] != values[j] ? this->distance(j) : distance;
      wins |= found != found && before == before;
    }
    if (wins) best[patch.slab][half] = found, column[patch.slab][half] = c.column(patch, 0) + distance;
  }
  DEVICE void end(const Context& c, int slab, int half, int row) {
    using Key = Keys<Reducer, Value>;
    const u64 key = Key::best_of_quad(Key::of(best[slab][half], column[slab][half]));
    if (c.lane % 4 == 0 && row >= 0) Key::store(c, MEMORY, row, 0, key);
  }
};

// A quad keeps its row's list in shared memory, best first, with EACH places for each lane. Only the K-th key stays in
// registers, so most values cost one comparison.
ROW_PORT(TopOfRow) {
  using Key = Keys<Reducer, Value>;
  static constexpr int K = Reducer::K, EACH = (K + 3) / 4;
  u64 threshold[SLABS][2];

  static DEVICE u32 list_of(const Context& c, int slab, int half) {
    return c.group_memory() + OFFSET + ((2 * slab + half) * EACH * 128 + c.group_thread()) * sizeof(u64);
  }
  static DEVICE u64& kept(u32 list, int i) { return shared_at<u64>(list + i * 128 * sizeof(u64)); }

  // The eight quads insert at the same time, one key each. Returns the new threshold.
  static DEVICE u64 insert(u32 list, u64 key, int lane) {
    u64 above = __shfl_up_sync(~0u, kept(list, EACH - 1), 1, 4), last = 0;
    if (lane % 4 == 0) above = ~0ull;
    UNROLL for (int i = 0; i < EACH; i++) {
      const u64 old = kept(list, i), now = max(old, min(key, above));
      kept(list, i) = now, above = old;
      if (i == (K - 1) % EACH) last = now;
    }
    return __shfl_sync(~0u, last, (K - 1) / EACH, 4);
  }

  DEVICE void begin(const Context& c, int slab, int half) {
    threshold[slab][half] = 0;
    UNROLL for (int i = 0; i < EACH; i++) kept(list_of(c, slab, half), i) = 0;
  }
  DEVICE void take(const Context& c, Patch patch, int half, const Value (&values)[ROW_VALUES]) {
    const int first = c.column(patch, 0);
    u64& least = threshold[patch.slab][half];
    if (!__any_sync(~0u, Key::of(this->joined(values), first) > least)) return;
    const Value bar = Key::value_of(least);
    u32 waiting = 0;
    UNROLL for (int j = 0; j < ROW_VALUES; j++) {
      const bool loses = Reducer::LARGEST ? values[j] <= bar : values[j] >= bar;  // it comes later, so a tie loses
      waiting |= u32(!loses || least == 0) << j;
    }
    _Pragma("unroll 1") while (__any_sync(~0u, waiting)) {
      const int next = __ffs(waiting) - 1, column = first + this->distance(next);
      Value value = values[0];
      UNROLL for (int j = 1; j < ROW_VALUES; j++) value = j == next ? values[j] : value;
      const u64 own = waiting && column < c.p.n ? Key::of(value, column) : 0, chosen = Key::best_of_quad(own);
      least = insert(list_of(c, patch.slab, half), chosen, c.lane);
      if (own == chosen || own <= least) waiting &= waiting - 1;
    }
  }
  DEVICE void end(const Context& c, int slab, int half, int row) {
    UNROLL for (int i = 0; i < EACH; i++) {
      const int place = c.lane % 4 * EACH + i;
      if (row >= 0 && place < K) Key::store(c, MEMORY, row, place, kept(list_of(c, slab, half), i));
    }
  }
};
