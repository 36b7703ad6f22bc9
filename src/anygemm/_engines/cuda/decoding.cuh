// Writes quantised weights out, exactly as `unpack` gives them and then rounded. A thread takes one run of codes.
#include "codes.cuh"
#include "indexing.cuh"
#include "pack.cuh"

// The axes are the batch's, the columns of b, and the runs of a column.
struct Parameters {
  View<RANK> codes, planes[PLANES], target;
  Divisor sizes[RANK];
  i64 runs, plane_width;
  Levels levels;
};

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ Parameters p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const i64 run = i64(blockIdx.x) * THREADS + threadIdx.x;
  i64 index[RANK];
  unravel<0, RANK>(min(run, p.runs - 1), p.sizes, index);  // spare lanes stay, as they hold some of the table
  const auto codes = Pack<u32, 4>::load(p.codes.at(index));
  const float table_entry = p.levels.entry_of_lane();
  UNROLL for (int half = 0; half < HALVES; ++half) {
    const u64 k = (index[RANK - 1] * HALVES + half) * SLICE;
    const BlockNumbers numbers(p.levels, [&](auto plane) {
      const auto* first = reinterpret_cast<const typename decltype(plane)::Type*>(p.planes[plane.INDEX].at(index));
      return first[plane.SPAN == WHOLE_ROW ? 0 : k / plane.SPAN * p.plane_width];
    });
    float weights[SLICE];
    UNROLL for (int i = 0; i < SLICE; ++i) {
      const float level = level_of(codes[i % 8 / 2], half, i % 2 * 2 + i / 8, table_entry);
      const float scaled = __fmul_rn(level - numbers.zero, numbers.scale);
      weights[i] = (MINIMUMS < 0 ? scaled : __fadd_rn(scaled, numbers.minimum)) * numbers.of_row;
    }
    if (run < p.runs) Pack<Weight, SLICE>::rounded(weights).store(p.target.at(index) + half * SLICE * sizeof(Weight));
  }
}
