// The kernel's argument, and the shape of its sums.
//
// wgmma takes only its first operand from registers, so the weights go there and each tile is summed transposed.
// A warpgroup takes SLABS times 64 columns of b, and all TILE_M rows of `a`.
#include "chunk.cuh"
#include "codes.cuh"
#include "groups.cuh"
#include "ptx.cuh"

constexpr int WIDTH = 64 * SLABS * WARPGROUPS / PARTS;  // result columns of a tile
constexpr int TILE_WARPS = 4 * WARPGROUPS;
constexpr bool ROUNDS = sizeof(Term) == 1;  // `a` comes rounded to 8 bits

// A tile reads its columns in segments: one for each part of b, or one for all if they are interleaved.
constexpr int SEGMENTS = SPACING > 1 ? 1 : PARTS, SEGMENT_COLUMNS = WIDTH * SPACING;

// Value 4j + 2c + r of a slab is for the thread's column c, and for row 8j + 2 (lane % 4) + r.
// It is kept at that index ^ SWAP, which puts a sum in another register bank than the product that is added to it.
using Sums = Sum[SLABS][TILE_M / 2];
constexpr int SWAP = ROUNDS;

// Two warpgroups that start their slabs together also scale them together, and the tensor cores then stand idle.
constexpr bool TAKES_TURNS = SLABS == 2;

struct Arguments {
  TensorMap a[1 + 2 * ROUNDS];  // its terms, and if they are rounded their ratios and totals
  TensorMap codes, planes[PLANES];
  Elementwise elementwise;
  Levels levels;
  char* partials;
  GroupEnds ends;
  int m, n, k, steps, batch_sizes[1];
  int cluster_m, cluster_n, tiles_m, tiles_n, tiles, band, streamed_tiles, stream_share;  // as work.cuh reads them
  int a_rows;                  // that are loaded, where there are fewer than a tile has
  int a_is_batched, b_is_batched, b_is_read_once;
  int prefetch_steps;
  int first_columns[SEGMENTS];
};
