// A map some of whose operands are contiguous down the columns. Those are staged: a square tile is read
// along its columns into shared memory, and taken from there along its rows.
#include "chunk.cuh"

constexpr int TILE = SPAN * VECTOR, DEPTH = TILE * SPAN / THREADS, DOWN = RANK - 2;

struct Parameters {
  Elementwise elementwise;
  Divisor sizes[RANK];  // the last two count tiles
  i64 rows, columns;
};

// The swizzle spreads the SPAN threads that gather one row over the banks.
DEVICE int place(int row, int column) { return column * TILE + (row ^ column / VECTOR * VECTOR); }

template <class P> DEVICE typename P::Stored* tile_of() {
  __shared__ alignas(16) typename P::Stored tile[TILE * TILE];
  return tile;
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ Parameters p) {
  let_next_kernel_start();
  i64 corner[RANK];
  unravel<0, RANK>(blockIdx.x, p.sizes, corner);
  corner[DOWN] *= TILE, corner[LAST] *= TILE;
  const int height = min(p.rows - corner[DOWN], i64(TILE)), width = min(p.columns - corner[LAST], i64(TILE));
  const int along = threadIdx.x % SPAN * VECTOR;
  const auto across = [](int d) { return int(threadIdx.x / SPAN) + d * (THREADS / SPAN); };
  wait_for_previous_kernel();

  each_operand([&](auto port) {
    using P = decltype(port);
    if constexpr (P::STAGED) {
      const PortView& view = p.elementwise.ports[P::INDEX];
      const char* first = view.at(corner) + along * view.strides[DOWN];
      Fetched<P> fetched[DEPTH];
      UNROLL for (int d = 0; d < DEPTH; ++d) {
        const int end = across(d) < width ? min(height - along, VECTOR) : 0;
        fetched[d].fetch(view, first + across(d) * view.strides[LAST], view.strides[DOWN], 0, end);
      }
      UNROLL for (int d = 0; d < DEPTH; ++d) fetched[d].unskewed().store(tile_of<P>() + place(along, across(d)));
    }
  });
  __syncthreads();

  _Pragma("unroll 2") for (int d = 0; d < DEPTH; ++d) {
    Chunk chunk;
    UNROLL for (int axis = 0; axis < RANK; ++axis) chunk.index[axis] = corner[axis];
    chunk.index[DOWN] += across(d), chunk.index[LAST] += along;
    chunk.clip(across(d) < height, p.columns);
    chunk.fetch(p.elementwise);
    each_operand([&](auto port) {
      using P = decltype(port);
      if constexpr (P::STAGED) {
        const char* first = reinterpret_cast<const char*>(tile_of<P>() + place(across(d), along));
        chunk.operands[port].low = Fetched<P>::Elements::gather(first, TILE * Fetched<P>::SIZE);
      }
    });
    chunk.evaluate(p.elementwise);
    chunk.store(p.elementwise);
  }
}
