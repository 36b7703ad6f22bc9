// The kernel's argument, and the shape of its sums.
#include "generated_constants.cuh"
#include "groups.cuh"
#include "ptx.cuh"

constexpr int WIDTH = TILE_N / PARTS;                     // result columns of a tile
constexpr int GROUP_ROWS = PING_PONG ? TILE_M : TILE_M / 2;  // rows of a tile that one warpgroup sums
constexpr int SLABS = GROUP_ROWS / 64;                    // one wgmma covers 64 rows
constexpr int TILE_WARPS = PING_PONG ? 4 : 8;             // that sum one tile
constexpr int FACTOR_RANK = 2 + BATCH_AXES + HAS_SUMMED_AXIS;

using Sums = Sum[SLABS][TILE_N / 2];

struct Memory {
  char* base;
  i64 row_stride, column_stride;
  i64 outer_strides[3];  // the batch axes, then the summed one; 0 where the view is broadcast
};

struct Arguments {
  TensorMap maps[MAPS];        // a, the parts of b, then the epilogue's
  Memory memories[MEMORIES];   // a, b, then the epilogue's
  i64 numbers[NUMBERS];
  char* partials;
  GroupEnds ends;
  int m, n, k;
  int steps, steps_per_term;  // of TILE_K: in all, and for one index of the summed axis
  int batch_sizes[3];
  // Work is dealt out to clusters, whose blocks take neighbouring tiles and share their loads.
  int cluster_m, cluster_n, tiles_m, tiles_n, tiles;
  int band;                         // rows of tiles walked together, so that concurrent tiles share L2
  int streamed_tiles, stream_share;  // tiles whose steps are dealt out evenly, and how many each cluster gets
  int stages, a_rows, b_columns;     // a small K-major factor leaves the rest of its tile unloaded
  int prefetch_steps;
  int a_is_read_once, b_is_read_once;
  int run_tiles, slots;  // see runs.cuh
};
