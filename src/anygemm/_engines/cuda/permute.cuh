// A copy that reorders any number of axes, however short. A block moves a box at a time: it reads the box in
// the source's order, and writes it in the target's, by way of shared memory.
//
// The unit is a square of SIDE by SIDE words, which one thread transposes in its registers. The last box along
// an axis overlaps the one before, so all boxes have one shape, and each thread finds its offsets only once.
#include "generated_constants.cuh"
#include "pack.cuh"

constexpr int ROW_BYTES = SIDE * WORDS * sizeof(Word);
using Row = Pack<Word, SIDE * WORDS>;

// Division by multiplication, for numerators below 2^31.
struct Count {
  u32 size, multiplier, shift;

  // Removes the lowest digit of `flat`, and returns it.
  DEVICE u32 take(u32& flat) const {
    const u32 rest = (__umulhi(flat, multiplier) + flat) >> shift, digit = flat - rest * size;
    flat = rest;
    return digit;
  }
};

struct InnerAxis {
  Count side;
  u32 stride, place;  // in bytes; and in units, as the box is read
};

struct OuterAxis {
  Count boxes;
  u32 side, last, source_stride, target_stride;  // `last` is where the last box starts
};

struct Parameters {
  const char* source;
  char* target;
  InnerAxis reading[INNER], writing[INNER];  // innermost first
  OuterAxis outer[OUTER];
  u32 source_row_stride, target_row_stride, units, boxes;
};

// Folding the higher bits into the lowest spreads every stride that is a power of two over the banks.
DEVICE u32 swizzled(u32 place) {
  constexpr int BITS = ROW_BYTES == 16 ? 3 : ROW_BYTES == 8 ? 4 : 5;
  return place ^ (place >> BITS ^ place >> 2 * BITS ^ place >> 3 * BITS) % (1 << BITS);
}

DEVICE Row column(const Row (&square)[SIDE], int index) {
  if constexpr (SIDE == 1) return square[0];
  Row gathered{};
  UNROLL for (int row = 0; row < SIDE; ++row) gathered.fill(row, square[row][index]);
  return gathered;
}

extern "C" __global__ void __launch_bounds__(THREADS, 3) KERNEL_NAME(const __grid_constant__ Parameters p) {
  let_next_kernel_start();
  __shared__ alignas(16) char staged[SIDE][THREADS * DEPTH * ROW_BYTES];  // for each row of the squares

  // Threads past the box's end repeat its last unit, but store nothing to global memory.
  u32 from[DEPTH], to[DEPTH], staged_at[DEPTH], taken_at[DEPTH];
  UNROLL for (int d = 0; d < DEPTH; ++d) {
    const u32 unit = threadIdx.x + d * blockDim.x;
    u32 read = min(unit, p.units - 1), written = read, place = 0;
    from[d] = to[d] = 0;
    UNROLL for (int axis = 0; axis < INNER; ++axis) {
      from[d] += p.reading[axis].side.take(read) * p.reading[axis].stride;
      const u32 index = p.writing[axis].side.take(written);
      to[d] += index * p.writing[axis].stride, place += index * p.writing[axis].place;
    }
    staged_at[d] = swizzled(unit) * ROW_BYTES, taken_at[d] = swizzled(place) * ROW_BYTES;
  }
  wait_for_previous_kernel();

  for (u32 box = blockIdx.x; box < p.boxes; box += gridDim.x) {
    u32 rest = box, source_corner = 0, target_corner = 0;
    UNROLL for (const OuterAxis& axis : p.outer) {
      const u32 start = min(axis.boxes.take(rest) * axis.side, axis.last);
      source_corner += start * axis.source_stride, target_corner += start * axis.target_stride;
    }
    Row squares[DEPTH][SIDE];
    UNROLL for (int d = 0; d < DEPTH; ++d) {
      UNROLL for (int row = 0; row < SIDE; ++row) {
        squares[d][row] = Row::load(p.source + (source_corner + from[d] + row * p.source_row_stride));
      }
    }
    __syncthreads();  // the box before has been taken
    UNROLL for (int d = 0; d < DEPTH; ++d) {
      UNROLL for (int row = 0; row < SIDE; ++row) {
        column(squares[d], row).store(staged[row] + staged_at[d]);
      }
    }
    __syncthreads();
    UNROLL for (int d = 0; d < DEPTH; ++d) {
      UNROLL for (int row = 0; row < SIDE; ++row) {
        squares[d][row] = Row::load(staged[row] + taken_at[d]);
      }
    }
    UNROLL for (int d = 0; d < DEPTH; ++d) {
      if (threadIdx.x + d * blockDim.x >= p.units) break;
      UNROLL for (int row = 0; row < SIDE; ++row) {
        squares[d][row].store(p.target + (target_corner + to[d] + row * p.target_row_stride));
      }
    }
  }
}
