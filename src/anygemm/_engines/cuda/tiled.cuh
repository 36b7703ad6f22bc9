// The general product. A block of 16 x 16 threads owns a square tile, and each thread SIDE x SIDE elements.
// Every element adds its terms in order, one at a time, so its bits do not depend on the tile or its place.
// With SPLIT, the first batch axis tells which stretch of the steps the block covers.
#include "chunk.cuh"
#include "factors.cuh"
#include "groups.cuh"

constexpr int GRID = 16, THREADS = GRID * GRID, TILE = GRID * SIDE, RUN = SIDE < 4 ? SIDE : 4;
constexpr int STEP = GRID;  // terms between barriers

struct Parameters {
  Elementwise elementwise;
  Factors factors;
  Divisor tiles[RANK];            // the batch sizes, then the tiles down and across
  Divisor sums[SUMMED_RANK + 1];  // the summed sizes, then the steps in K
  i64 steps, steps_per_split, groups;
  GroupEnds ends;
};

// The rows and terms that a block may touch.
struct Bounds {
  i64 end_row, first_term, end_term;
  bool is_past_the_groups;
};

// Over rows, `corner` arrives counting the tiles of all groups together, and leaves as a group and a row.
DEVICE Bounds find_group(const Parameters& p, i64* corner) {
  const Factors& f = p.factors;
  if constexpr (GROUPING == UNGROUPED) return {f.m, 0, f.k};
  wait_for_previous_kernel();
  i64 begin = 0;
  for (i64 group = 0;; ++group) {
    const bool is_past = group == p.groups;
    const i64 end = is_past ? f.m : p.ends.end_of(group, begin, GROUPING == GROUPED_K ? f.k : f.m);
    if constexpr (GROUPING == GROUPED_K) {
      if (group == corner[0]) return {f.m, begin, end};
    } else if (is_past || corner[ROW] < end - begin) {
      corner[0] = group - is_past, corner[ROW] += begin;
      return {end, 0, is_past ? 0 : f.k, is_past};
    } else {
      corner[ROW] -= (end - begin + TILE - 1) / TILE * TILE;
    }
    begin = end;
  }
}

using Slab = Sum[STEP][TILE + 4];  // padded against bank conflicts in the transposing store

// A thread's rows or columns lie in runs of four, so that a warp reads shared memory without conflicts.
DEVICE int owned(int thread, int i) { return i / RUN * GRID * RUN + thread * RUN + i % RUN; }

// Carries STEP x TILE elements of a factor to shared memory. Neighbouring threads follow the inner axis.
template <class T, bool K_INNER> struct Carrier {
  T held[SIDE];

  static DEVICE int term() { return K_INNER ? threadIdx.x % GRID : threadIdx.x / GRID; }
  static DEVICE int line() { return K_INNER ? threadIdx.x / GRID : threadIdx.x % GRID; }

  DEVICE void fetch(const char* corner, i64 term_stride, i64 line_stride, i64 terms, int lines) {
    const char* first = corner + term() * term_stride + line() * line_stride;
    const int left = term() < terms ? lines - line() : 0;
    UNROLL for (int i = 0; i < SIDE; ++i, first += GRID * line_stride) {
      held[i] = i * GRID < left ? *reinterpret_cast<const T*>(first) : T{};
    }
  }

  DEVICE void deliver(Slab& slab) const {
    UNROLL for (int i = 0; i < SIDE; ++i) slab[term()][line() + i * GRID] = promoted(held[i]);
  }
};

DEVICE void read_owned(const Sum* line, int thread, Sum (&values)[SIDE]) {
  UNROLL for (int i = 0; i < SIDE; i += RUN) {
    const auto run = Pack<Sum, RUN>::load(line + owned(thread, i));
    UNROLL for (int j = 0; j < RUN; ++j) values[i + j] = run[j];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ Parameters p) {
  __shared__ alignas(16) Slab a_slab, b_slabs[PARTS];
  const Factors& f = p.factors;
  i64 corner[RANK];
  unravel<0, RANK>(blockIdx.x, p.tiles, corner);
  corner[ROW] *= TILE, corner[LAST] *= TILE;
  const Bounds bounds = find_group(p, corner);
  if (corner[ROW] >= bounds.end_row) return;
  const int height = min(bounds.end_row - corner[ROW], i64(TILE)), width = min(f.n - corner[LAST], i64(TILE));
  const int x = threadIdx.x % GRID, y = threadIdx.x / GRID;

  Carrier<A, A_K_INNER> a_carrier;
  Carrier<B, B_K_INNER> b_carriers[PARTS];
  const auto fetch = [&](i64 step) {
    i64 index[FACTOR_RANK];
    UNROLL for (int axis = 0; axis < BATCH_RANK; ++axis) index[axis] = corner[axis];
    unravel<0, SUMMED_RANK + 1>(step, p.sums, index + BATCH_RANK);
    const i64 term = bounds.first_term + index[FACTOR_RANK - 2] * STEP;
    index[FACTOR_RANK - 2] = corner[ROW], index[FACTOR_RANK - 1] = term;
    a_carrier.fetch(f.a.at(index), f.right(f.a), f.down(f.a), bounds.end_term - term, height);
    index[FACTOR_RANK - 2] = term, index[FACTOR_RANK - 1] = corner[LAST];
    UNROLL for (int part = 0; part < PARTS; ++part) {
      b_carriers[part].fetch(f.b[part].at(index), f.down(f.b[part]), f.right(f.b[part]), bounds.end_term - term, width);
    }
  };

  Sum sums[SIDE][SIDE][PARTS] = {};
  const i64 begin = SPLIT ? corner[0] * p.steps_per_split : 0;
  const i64 end = GROUPING == UNGROUPED ? min(begin + p.steps_per_split, p.steps)
                                        : (bounds.end_term - bounds.first_term + STEP - 1) / STEP;
  wait_for_previous_kernel();
  fetch(begin);
  _Pragma("unroll 1") for (i64 step = begin; step < end; ++step) {
    a_carrier.deliver(a_slab);
    UNROLL for (int part = 0; part < PARTS; ++part) b_carriers[part].deliver(b_slabs[part]);
    __syncthreads();
    if (step + 1 < end) fetch(step + 1);
    _Pragma("unroll 4") for (int term = 0; term < STEP; ++term) {
      Sum a[SIDE], b[SIDE];
      read_owned(a_slab[term], y, a);
      UNROLL for (int part = 0; part < PARTS; ++part) {
        read_owned(b_slabs[part][term], x, b);
        UNROLL for (int i = 0; i < SIDE; ++i) {
          UNROLL for (int j = 0; j < SIDE; ++j) sums[i][j][part] = op::multiply_add(a[i], b[j], sums[i][j][part]);
        }
      }
    }
    __syncthreads();
  }

  // Only now: blocks that start early crowd onto whichever multiprocessors have room at the time.
  let_next_kernel_start();

  // The sums pass through shared memory, 16 rows at a time, so that the epilogue's code appears once.
  _Pragma("unroll 1") for (int round = 0; round < SIDE; ++round) {
    UNROLL for (int i = 0; i < SIDE; ++i) {
      if (i != round) continue;
      UNROLL for (int j = 0; j < SIDE; ++j) {
        UNROLL for (int part = 0; part < PARTS; ++part) b_slabs[part][y][owned(x, j)] = sums[i][j][part];
      }
    }
    __syncwarp();  // a row stays within the warp that computed it
    _Pragma("unroll 1") for (int column = x; column < width && owned(y, round) < height; column += GRID) {
      Chunk element;
      UNROLL for (int axis = 0; axis < RANK; ++axis) element.index[axis] = corner[axis];
      element.index[ROW] += owned(y, round), element.index[LAST] += column;
      Sum parts[PARTS];
      UNROLL for (int part = 0; part < PARTS; ++part) parts[part] = b_slabs[part][y][column];
      element.fetch(p.elementwise);
      element.evaluate(p.elementwise, [&](int) { return parts; });
      if (bounds.is_past_the_groups) element.results = {};
      element.store(p.elementwise);
    }
    __syncwarp();
  }
}
