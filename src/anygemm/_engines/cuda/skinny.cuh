// A few rows of `a` by a large `b`, which is read once. A team owns COLUMNS columns of every row, and its
// lanes share out K in steps of TERMS terms. Where `b` is contiguous along N (INTERLEAVED) a load takes one
// term of all the columns; otherwise it takes all the terms of one column.
// With SPLIT, the first batch axis tells which stretch of the steps the team covers.
#include "chunk.cuh"
#include "factors.cuh"
#include "teams.cuh"

constexpr int WIDTH = INTERLEAVED ? COLUMNS : TERMS, LOADS = INTERLEAVED ? TERMS : COLUMNS;
constexpr int SUMS = ROWS * COLUMNS * PARTS;
using Weights = Pack<B, WIDTH>;

struct Parameters {
  Elementwise elementwise;
  Factors factors;
  Divisor sizes[RANK];  // the batch sizes, 1, and the teams across a matrix
  i64 teams, steps, steps_per_split, log2_lanes;
};

// Passes `b` by the L1 cache, which is left to `a`.
DEVICE Weights stream(const char* first) {
  if constexpr (Weights::BYTES == 16 && WIDTH > 1) {
    Weights w;
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w.words[0]), "=r"(w.words[1]), "=r"(w.words[Weights::WORDS - 2]),
                   "=r"(w.words[Weights::WORDS - 1])
                 : "l"(first));
    return w;
  } else {
    return Weights::load(first);
  }
}

// L2 is coherent, so this is safe while the previous kernel is still writing.
DEVICE void prefetch_to_l2(const char* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// The terms of one step, from every row of `a`.
DEVICE void read_a(const Factors& f, const char* matrix, i64 step, Sum (&a)[ROWS][TERMS]) {
  if constexpr (A_ROWS_ADJACENT) {
    const auto block = Pack<A, ROWS * TERMS>::load(matrix + step * (ROWS * TERMS * sizeof(A)));
    UNROLL for (int i = 0; i < ROWS * TERMS; ++i) a[i % ROWS][i / ROWS] = promoted(block, i);
  } else {
    const char* first = matrix + step * (TERMS > 1 ? i64(TERMS * sizeof(A)) : f.right(f.a));
    UNROLL for (int i = 0; i < ROWS; ++i) {
      const auto row = Pack<A, TERMS>::load(first + (i ? min(i, int(f.m) - 1) : 0) * f.down(f.a));
      UNROLL for (int t = 0; t < TERMS; ++t) a[i][t] = promoted(row, t);
    }
  }
}

struct Lane {
  const char* a;
  const char* b[PARTS][LOADS];
  i64 b_step;
  Sum sums[SUMS] = {};  // [row][column][part]

  // COUNT steps, `spread` apart, with all of their loads from `b` in flight together.
  template <int COUNT> DEVICE void advance(const Factors& f, i64 step, u32 spread) {
    Weights weights[COUNT][PARTS][LOADS];
    UNROLL for (int d = 0; d < COUNT; ++d) {
      UNROLL for (int i = 0; i < PARTS * LOADS; ++i) {
        weights[d][i / LOADS][i % LOADS] = stream(b[i / LOADS][i % LOADS] + (step + d * spread) * b_step);
      }
    }
    UNROLL for (int d = 0; d < COUNT; ++d) {
      Sum rows[ROWS][TERMS];
      read_a(f, a, step + d * spread, rows);
      UNROLL for (int t = 0; t < TERMS; ++t) {
        UNROLL for (int i = 0; i < COLUMNS * PARTS; ++i) {
          const int column = i / PARTS;
          const Sum weight = promoted(weights[d][i % PARTS][INTERLEAVED ? t : column], INTERLEAVED ? column : t);
          UNROLL for (int row = 0; row < ROWS; ++row) {
            Sum& sum = sums[row * COLUMNS * PARTS + i];
            sum = op::multiply_add(rows[row][t], weight, sum);
          }
        }
      }
    }
  }
};

// With no stated budget of registers, the assembler saves them by issuing each load just before its use.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) KERNEL_NAME(const __grid_constant__ Parameters p) {
  __shared__ Sum shared[THREADS * SUMS];
  let_next_kernel_start();
  const Factors& f = p.factors;
  const Teams teams(p.log2_lanes);
  const u64 first_team = u64(blockIdx.x) * teams.count;
  i64 index[RANK];
  unravel<0, RANK>(first_team + teams.own, p.sizes, index);
  const i64 begin = SPLIT ? index[0] * p.steps_per_split : 0;
  const i64 end = first_team + teams.own < p.teams ? min(begin + p.steps_per_split, p.steps) : 0;
  i64 step = begin + teams.lane;

  Lane lane;
  lane.a = f.a.at<BATCH_RANK>(index);
  lane.b_step = !INTERLEAVED && TERMS > 1 ? i64(Weights::BYTES) : TERMS * f.down(f.b[0]);
  UNROLL for (int i = 0; i < PARTS * LOADS; ++i) {
    const auto& part = f.b[i / LOADS];
    const i64 term = INTERLEAVED ? i % LOADS : 0;
    const i64 column = INTERLEAVED ? index[LAST] * COLUMNS : min(index[LAST] * COLUMNS + i % LOADS, f.n - 1);
    const char* first = part.at<BATCH_RANK>(index) + term * f.down(part) + column * f.right(part);
    lane.b[i / LOADS][i % LOADS] = first;
    UNROLL for (int d = 0; d < DEPTH; ++d) {
      if (step + d * teams.lanes < end) prefetch_to_l2(first + (step + d * teams.lanes) * lane.b_step);
    }
  }
  wait_for_previous_kernel();

  _Pragma("unroll 1") for (; step + (DEPTH - 1) * teams.lanes < end; step += DEPTH * teams.lanes) {
    lane.advance<DEPTH>(f, step, teams.lanes);
  }
  if (DEPTH > 2 && step + (DEPTH / 2 - 1) * teams.lanes < end) {
    lane.advance<(DEPTH + 1) / 2>(f, step, teams.lanes);
    step += DEPTH / 2 * teams.lanes;
  }
  _Pragma("unroll 1") for (; step < end; step += teams.lanes) lane.advance<1>(f, step, 0);

  const auto add = [](Sum x, Sum y) { return op::add(x, y); };
  teams.publish(lane.sums, shared, add);
  __syncthreads();
  _Pragma("unroll 1") for (u32 item = threadIdx.x; item < teams.count * COLUMNS * ROWS; item += THREADS) {
    const u32 column = item % COLUMNS, team = item / COLUMNS & teams.count - 1;
    const u32 row = item / COLUMNS * teams.lanes / THREADS;
    Chunk element;
    unravel<0, RANK>(first_team + team, p.sizes, element.index);
    element.index[ROW] = row, element.index[LAST] = element.index[LAST] * COLUMNS + column;
    if (first_team + team >= p.teams || row >= f.m || element.index[LAST] >= f.n) continue;
    element.fetch(p.elementwise);
    Sum parts[PARTS];
    UNROLL for (int part = 0; part < PARTS; ++part) {
      parts[part] = teams.total<SUMS>(shared, team * SUMS + (row * COLUMNS + column) * PARTS + part, add);
    }
    element.evaluate(p.elementwise, [&](int) { return parts; });
    element.store(p.elementwise);
  }
}
