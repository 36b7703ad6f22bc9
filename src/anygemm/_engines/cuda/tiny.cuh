// Products with a short K, such as batches of small matrices. A thread owns ROWS x VECTOR elements and reads
// its factors straight from global memory: the L1 cache does the sharing, and no barrier holds up a load.
// A thread's rows are spread out, so that neighbouring threads touch neighbouring rows.
#include "chunk.cuh"
#include "factors.cuh"

struct Parameters {
  Elementwise elementwise;
  Factors factors;
  Divisor sizes[RANK];  // the batch sizes, then the threads down and across a matrix
  i64 threads;
};

// RUN neighbouring terms of each of a thread's rows of `a`, or columns of `b`.
template <class T, bool WIDE> DEVICE Pack<T, RUN> terms(const char* line, i64 stride, int k) {
  if constexpr (WIDE && RUN > 1) return Pack<T, RUN>::load(line + k * sizeof(T));
  else return Pack<T, RUN>::gather(line + k * stride, stride);
}

DEVICE void read_b(const View<RANK>& view, const char* first, int k, Sum (&b)[RUN][VECTOR]) {
  if constexpr (B_WIDE_ROWS) {
    UNROLL for (int t = 0; t < RUN; ++t) {
      const auto row = Pack<B, VECTOR>::load(first + (k + t) * Factors::down(view));
      UNROLL for (int j = 0; j < VECTOR; ++j) b[t][j] = promoted(row, j);
    }
  } else {
    UNROLL for (int j = 0; j < VECTOR; ++j) {
      const auto column = terms<B, B_WIDE_COLUMNS>(first + j * Factors::right(view), Factors::down(view), k);
      UNROLL for (int t = 0; t < RUN; ++t) b[t][j] = promoted(column, t);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 4) KERNEL_NAME(const __grid_constant__ Parameters p) {
  let_next_kernel_start();
  const Factors& f = p.factors;
  const u64 flat = u64(blockIdx.x) * THREADS + threadIdx.x;
  i64 index[RANK];
  unravel<0, RANK>(flat, p.sizes, index);
  index[LAST] *= VECTOR;
  const i64 spread = p.sizes[ROW].size;
  const char* a_rows[ROWS];
  UNROLL for (int i = 0; i < ROWS; ++i) {
    a_rows[i] = f.a.at<BATCH_RANK>(index) + min(index[ROW] + i * spread, f.m - 1) * f.down(f.a);
  }
  wait_for_previous_kernel();
  if (flat >= p.threads) return;

  Sum sums[ROWS][VECTOR][PARTS] = {};
  _Pragma("unroll (RUNS_IN_FLIGHT)") for (int k = 0; k < K; k += RUN) {
    Pack<A, RUN> a[ROWS];
    UNROLL for (int i = 0; i < ROWS; ++i) a[i] = terms<A, A_WIDE>(a_rows[i], f.right(f.a), k);
    UNROLL for (int part = 0; part < PARTS; ++part) {
      Sum b[RUN][VECTOR];
      read_b(f.b[part], f.b[part].at<BATCH_RANK>(index) + index[LAST] * f.right(f.b[part]), k, b);
      UNROLL for (int t = 0; t < RUN; ++t) {
        UNROLL for (int i = 0; i < ROWS; ++i) {
          UNROLL for (int j = 0; j < VECTOR; ++j) {
            sums[i][j][part] = op::multiply_add(promoted(a[i], t), b[t][j], sums[i][j][part]);
          }
        }
      }
    }
  }

  Chunk chunks[ROWS];
  UNROLL for (int i = 0; i < ROWS; ++i) {
    UNROLL for (int axis = 0; axis < RANK; ++axis) chunks[i].index[axis] = index[axis];
    chunks[i].index[ROW] = min(index[ROW] + i * spread, f.m - 1);
    chunks[i].fetch(p.elementwise);
  }
  UNROLL for (int i = 0; i < ROWS; ++i) {
    chunks[i].evaluate(p.elementwise, [&](int j) { return sums[i][j]; });
    if (index[ROW] + i * spread < f.m) chunks[i].store(p.elementwise);
  }
}
