// Merges candidates into the state of a ranking, with a warp for each record. The warp keeps the record in
// registers, with place `slot * 32 + lane` in that lane, and most candidates cost one comparison with the last.
// With BY_THREAD a record keeps one of a few candidates, and a thread is enough.
#include "generated_constants.cuh"
#include "indexing.cuh"

constexpr int DEPTH = 8;  // loads that a lane has in flight
constexpr u32 ALL_LANES = ~0u;

struct Parameters {
  View<RANK> values, positions, best, indices, seen;
  Divisor sizes[RANK];
  i64 records, count, k, length;
};

struct Candidate {
  Value value;
  i64 index;

  DEVICE bool beats(Candidate other) const {
    const bool is_nan = value != value, other_is_nan = other.value != other.value;
    const bool is_better = (LARGEST ? value > other.value : value < other.value) | (is_nan & !other_is_nan);
    const bool is_tied = (value == other.value) | (is_nan & other_is_nan);
    return is_better | (is_tied & (index < other.index));
  }

  DEVICE Candidate of_lane(int lane) const {
    return {Value(__shfl_sync(ALL_LANES, value, lane)), __shfl_sync(ALL_LANES, index, lane)};
  }
};

// Each place that the newcomer beats takes what was above it, or the newcomer itself if that is not beaten.
DEVICE void insert(Candidate (&kept)[SLOTS], Candidate newcomer, int lane) {
  Candidate end_of_previous = newcomer;
  UNROLL for (int slot = 0; slot < SLOTS; ++slot) {
    const Candidate rotated = kept[slot].of_lane((lane + 31) % 32);
    const Candidate above = lane == 0 ? end_of_previous : rotated;
    end_of_previous = rotated;
    if (newcomer.beats(kept[slot])) kept[slot] = newcomer.beats(above) ? above : newcomer;
  }
}

struct Record {
  const Value* values;
  const Position* positions;
  Value* best;
  i64 *indices, *seen;
};

DEVICE void merge_by_thread(const Parameters& p, Record record) {
  const auto [values, positions, best, indices, seen] = record;
  const i64 first = *seen;
  Candidate kept = {*best, *indices};
  for (i64 column = 0; column < p.count; ++column) {
    const i64 position = HAS_POSITIONS ? i64(positions[column]) : column;
    const Candidate own = {values[column], first + position};
    if (position >= 0 && own.beats(kept)) kept = own;
  }
  *best = kept.value, *indices = kept.index, *seen = first + p.length;
}

DEVICE void merge_by_warp(const Parameters& p, Record record) {
  const auto [values, positions, best, indices, seen] = record;
  const int lane = threadIdx.x % 32, last_lane = (p.k - 1) % 32;
  const i64 first = *seen;

  // Places past k repeat the last, and are never stored.
  Candidate kept[SLOTS];
  UNROLL for (int slot = 0; slot < SLOTS; ++slot) {
    const i64 place = min(i64(slot * 32 + lane), p.k - 1);
    kept[slot] = {best[place], indices[place]};
  }
  Candidate last = kept[SLOTS - 1].of_lane(last_lane);

  _Pragma("unroll 1") for (i64 start = 0; start < p.count; start += DEPTH * 32) {
    Candidate loaded[DEPTH];
    UNROLL for (int d = 0; d < DEPTH; ++d) {
      const i64 column = start + d * 32 + lane;
      loaded[d] = {Value(0), -1};
      if (column < p.count) loaded[d] = {values[column], HAS_POSITIONS ? i64(positions[column]) : column};
    }
    UNROLL for (int d = 0; d < DEPTH; ++d) {
      const Candidate own = {loaded[d].value, first + loaded[d].index};
      u32 waiting = __ballot_sync(ALL_LANES, loaded[d].index >= 0 && own.beats(last));
      while (waiting) {
        insert(kept, own.of_lane(__ffs(waiting) - 1), lane);
        last = kept[SLOTS - 1].of_lane(last_lane);
        waiting &= (waiting - 1) & __ballot_sync(ALL_LANES, own.beats(last));
      }
    }
  }

  __syncwarp();
  UNROLL for (int slot = 0; slot < SLOTS; ++slot) {
    const int place = slot * 32 + lane;
    if (place < p.k) best[place] = kept[slot].value, indices[place] = kept[slot].index;
  }
  if (lane == 0) *seen = first + p.length;
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ Parameters p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const u64 number = (u64(blockIdx.x) * THREADS + threadIdx.x) / (BY_THREAD ? 1 : 32);
  if (number >= p.records) return;
  i64 at[RANK];
  unravel<0, RANK>(number, p.sizes, at);
  const Record record = {reinterpret_cast<const Value*>(p.values.at(at)), reinterpret_cast<const Position*>(p.positions.at(at)),
                         reinterpret_cast<Value*>(p.best.at(at)), reinterpret_cast<i64*>(p.indices.at(at)),
                         reinterpret_cast<i64*>(p.seen.at(at))};
  if constexpr (BY_THREAD) merge_by_thread(p, record);
  else merge_by_warp(p, record);
}
