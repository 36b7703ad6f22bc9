// A few rows of `a` by quantised weights, which are read once and decoded in registers.
//
// A thread block owns 16 columns, and its warps share out K. The weights are the tall operand of mma, and the
// rows of `a` the narrow one. A lane takes a whole run of codes at a time, from each of two columns. The order
// of the terms within an mma is free, so it pairs them with the same neighbours of `a`, and nothing is shuffled.
#include "chunk.cuh"
#include "codes.cuh"
#include "factors.cuh"
#include "groups.cuh"

constexpr int WARPS = THREADS / 32, COLUMNS = 16, ROWS = 8 * ROW_TILES;
constexpr int DEPTH = PARTS == 1 ? 2 : 1;  // steps whose loads are in flight together
constexpr int STEPS_AHEAD = 4;            // of a warp, by which it prefetches
constexpr int BLOCKS_IN_A_RUN = BLOCK % (HALVES * SLICE) ? HALVES : 1;

struct Parameters {
  Elementwise elementwise;
  Factors factors;  // whose b are the codes
  View<RANK> planes[PARTS][PLANES];
  Divisor sizes[RANK];  // the batch sizes, 1, and the thread blocks across a matrix
  i64 steps, groups;    // a step is four runs of each column
  i64 plane_width;
  GroupEnds ends;
  Levels levels;
};

// Where a lane's run of one step lies.
struct Place {
  int byte;

  DEVICE explicit Place(int step) : byte(step * 4 * RUN + threadIdx.x % 4 * RUN) {}
  DEVICE int k(int half) const { return byte * HALVES + half * SLICE; }
};

struct Run {
  u32 words[4];
  Decoder<A> decoders[BLOCKS_IN_A_RUN];
};

struct Column {
  const Parameters& p;
  const i64* index;  // of the matrix
  int part;
  i64 column;

  DEVICE const char* start_in(const View<RANK>& view) const {
    return view.at<BATCH_RANK>(index) + column * view.strides[LAST];
  }

  // L2 is coherent, so this is safe while the previous kernel is still writing.
  DEVICE void prefetch(Place place) const {
    if (place.k(0) < p.factors.k) asm volatile("prefetch.global.L2 [%0];" ::"l"(start_in(p.factors.b[part]) + place.byte));
  }

  // Past the end of K, its weights are zero.
  DEVICE Run fetch(Place place) const {
    Run run = {};
    if (place.k(0) < p.factors.k) {
      asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"  // L1 is left to `a`
                   : "=r"(run.words[0]), "=r"(run.words[1]), "=r"(run.words[2]), "=r"(run.words[3])
                   : "l"(start_in(p.factors.b[part]) + place.byte));
    }
    UNROLL for (int half = 0; half < BLOCKS_IN_A_RUN; ++half) {
      if (place.k(half) >= p.factors.k) continue;
      run.decoders[half] = Decoder<A>::of(BlockNumbers(p.levels, [&](auto plane) {
        const auto* first = reinterpret_cast<const typename decltype(plane)::Type*>(start_in(p.planes[part][plane.INDEX]));
        return first[u32(place.k(half)) / plane.SPAN * p.plane_width];
      }));
    }
    return run;
  }
};

// sums[2c + r] gains, for column lane / 4 + 8c and row 2 (lane % 4) + r, 16 terms: four from each lane of a quad.
DEVICE void multiply(float (&sums)[4], const u32 (&weights)[4], u32 first_of_a, u32 second_of_a) {
#define MMA(type)                                                                                        \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, "          \
               "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                           \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                              \
               : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(first_of_a), "r"(second_of_a))
  if constexpr (is_same<A, f16>) MMA("f16");
  else MMA("bf16");
}

// The rows of the thread block's group. The group after the last is the rows past the last end.
DEVICE void find_rows(const Parameters& p, i64 group, int& begin, int& end) {
  int latest = 0;
  for (i64 earlier = threadIdx.x % 32; earlier < group; earlier += 32) latest = p.ends.end_of(earlier, latest, p.factors.m);
  begin = __reduce_max_sync(~0u, latest);
  end = group == p.groups ? p.factors.m : p.ends.end_of(group, begin, p.factors.m);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) KERNEL_NAME(const __grid_constant__ Parameters p) {
  __shared__ float shares[WARPS][PARTS][ROWS][COLUMNS];
  let_next_kernel_start();
  const Factors& f = p.factors;
  const int warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4;
  i64 index[RANK];
  unravel<0, RANK>(blockIdx.x, p.sizes, index);
  const i64 first_column = index[LAST] * COLUMNS;
  const auto column_of = [&](int part, int which) {
    return Column{p, index, part, min(first_column + quad + 8 * which, f.n - 1)};
  };

  const float table_entry = p.levels.entry_of_lane();
  // It is not known yet which groups have rows, and the others' weights must not be read.
  UNROLL for (int i = 0; i < (GROUPING == UNGROUPED) * STEPS_AHEAD * PARTS * 2; ++i) {
    column_of(i / 2 % PARTS, i % 2).prefetch(Place(warp + i / (PARTS * 2) * WARPS));
  }
  wait_for_previous_kernel();

  int begin = 0, end = f.m;
  bool is_past_the_groups = false;
  if constexpr (GROUPING == GROUPED_ROWS) {
    find_rows(p, index[0], begin, end);
    is_past_the_groups = index[0] == p.groups;
    index[0] -= is_past_the_groups;
  }

  _Pragma("unroll 1") for (int first_row = begin; first_row < end; first_row += ROWS) {
    __syncthreads();  // the last shares are read
    float sums[PARTS][ROW_TILES][4] = {};
    const char* a = f.a.at<BATCH_RANK>(index) + (first_row + quad) * f.down(f.a);
    _Pragma("unroll 1") for (int step = warp; step < p.steps && !is_past_the_groups; step += DEPTH * WARPS) {
      Run runs[DEPTH][PARTS][2];
      UNROLL for (int i = 0; i < DEPTH * PARTS * 2; ++i) {
        const int depth = i / (PARTS * 2), part = i / 2 % PARTS;
        runs[depth][part][i % 2] = column_of(part, i % 2).fetch(Place(step + depth * WARPS));
        column_of(part, i % 2).prefetch(Place(step + (depth + STEPS_AHEAD) * WARPS));
      }
      UNROLL for (int i = 0; i < DEPTH * HALVES * 2; ++i) {
        // Eight terms of each row at a time, which meet one pair of codes from each word.
        const int depth = i / (HALVES * 2), half = i / 2 % HALVES, h = i % 2;
        const int k = Place(step + depth * WARPS).k(half) + 8 * h;
        Pack<A, 8> terms[ROW_TILES] = {};
        UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
          if (k < f.k && first_row + quad + 8 * tile < end) {
            terms[tile] = Pack<A, 8>::load(a + 8 * tile * f.down(f.a) + k * sizeof(A));
          }
        }
        UNROLL for (int j = 0; j < 2 * PARTS; ++j) {
          const int word = j % 2 * 2, part = j / 2;
          u32 weights[4];
          UNROLL for (int each = 0; each < 4; ++each) {
            const Run& run = runs[depth][part][each % 2];
            weights[each] = run.decoders[half % BLOCKS_IN_A_RUN].pair(run.words[word + each / 2], half, h, table_entry);
          }
          UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
            multiply(sums[part][tile], weights, terms[tile].words[word], terms[tile].words[word + 1]);
          }
        }
      }
    }

    // The warps' shares are added in a fixed order.
    UNROLL for (int i = 0; i < PARTS * ROW_TILES * 4; ++i) {
      const int part = i / (ROW_TILES * 4), tile = i / 4 % ROW_TILES;
      shares[warp][part][8 * tile + threadIdx.x % 4 * 2 + i % 2][quad + i % 4 / 2 * 8] = sums[part][tile][i % 4];
    }
    __syncthreads();
    _Pragma("unroll 1") for (int item = threadIdx.x; item < ROWS * COLUMNS; item += THREADS) {
      const int row = item / COLUMNS, column = item % COLUMNS;
      if (first_row + row >= end || first_column + column >= f.n) continue;
      Chunk element;
      UNROLL for (int axis = 0; axis < BATCH_RANK; ++axis) element.index[axis] = index[axis];
      element.index[ROW] = first_row + row, element.index[LAST] = first_column + column;
      element.fetch(p.elementwise);
      Sum parts[PARTS] = {};
      UNROLL for (int i = 0; i < WARPS * PARTS; ++i) parts[i % PARTS] += shares[i / PARTS][i % PARTS][row][column];
      element.evaluate(p.elementwise, [&](int) { return parts; });
      if (is_past_the_groups) element.results = {};
      element.store(p.elementwise);
    }
  }
}
