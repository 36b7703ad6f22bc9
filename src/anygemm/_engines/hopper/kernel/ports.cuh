// The ways in which the epilogue reads an operand or writes an output. Python picks a port for each view.
//
// A warp finishes its sums a patch at a time: 16 rows by PATCH_N columns. Value i of a thread lies in row
// lane / 4 + (i / 2 % 2) * 8 and column (i / 4) * 8 + (lane % 4) * 2 + i % 2 of the patch.
#include "activations.cuh"
#include "coordinates.cuh"
#include "ring.cuh"

constexpr int STRIPS = WIDTH / PATCH_N, PATCHES = SLABS * STRIPS, VALUES = PATCH_N / 2;

// Patches are taken slab by slab down each strip of columns.
struct Patch {
  int slab, strip;
  DEVICE u32 index() const { return strip * SLABS + slab; }
  DEVICE int column() const { return strip * PATCH_N; }
  DEVICE Patch later(int count) const { return {(slab + count) % SLABS, strip + (slab + count) / SLABS}; }
};

// What a consumer thread knows about where it is.
struct Context {
  const Arguments& p;
  const int warp, lane;  // the warp is counted among the consumers
  ShiftedPlace place;    // of the warpgroup's rows
  Link link;
  u32 patches_done = 0;  // before this tile; buffers alternate by it

  DEVICE int group_thread() const { return warp % 4 * 32 + lane; }
  DEVICE int warp_row(int slab) const { return place.row + slab * 64 + warp % 4 * 16; }
  DEVICE int row_in_patch(int i) const { return lane / 4 + i / 2 % 2 * 8; }
  DEVICE int column_in_patch(int i) const { return i / 4 * 8 + lane % 4 * 2 + i % 2; }
  DEVICE int row(Patch patch, int i) const { return warp_row(patch.slab) + row_in_patch(i); }
  DEVICE int column(Patch patch, int i) const { return place.column + patch.column() + column_in_patch(i); }

  // A square on the diagonal is its own mirror image, and is stored only once.
  DEVICE bool skips(int memory) const { return FOLDS && memory >= FIRST_MIRRORED && place.is_on_the_diagonal; }

  DEVICE u32 group_memory() const { return shared_base() + GROUP_MEMORY + warp / 4 * GROUP_BYTES; }
  DEVICE u32 warp_memory() const { return shared_base() + WARP_MEMORY + warp * WARP_BYTES; }
  DEVICE u32 load_buffer(Patch patch) const {
    return warp_memory() + (patches_done + patch.index()) % 2 * LOAD_BYTES;
  }
  DEVICE u32 store_buffer(Patch patch) const {
    return warp_memory() + 2 * LOAD_BYTES + (patches_done + patch.index()) % STORE_BUFFERS * STORE_BYTES;
  }
  DEVICE Barrier load_barrier(Patch patch) const {
    return {shared_base() + OPERAND_BARRIERS + 16 * warp + (patches_done + patch.index()) % 2 * 8};
  }
  DEVICE Coordinates corner(int memory, Patch patch) const {
    return coordinates(p.memories[memory], place.column + patch.column(), warp_row(patch.slab), place);
  }

  template <class T> DEVICE T& element(int memory, int row, int column) const {
    const Memory& view = p.memories[memory];
    char* address = view.base + row * view.row_stride + column * view.column_stride;
    UNROLL for (int axis = 0; axis < BATCH_AXES; axis++) address += place.outer[axis] * view.outer_strides[axis];
    return *reinterpret_cast<T*>(address);
  }
};

template <class T> struct alignas(2 * sizeof(T)) Pair { T values[2]; };

// Where an element lies in a patch's buffer.
template <class T> DEVICE u32 buffer_offset(int row, int column) {
  return swizzled<PATCH_N * sizeof(T)>((row * PATCH_N + column) * sizeof(T));
}

// The hooks, in the order that they run for a tile. Operands also have get(), and outputs put().
struct Port {
  DEVICE void before_sums(const Context&) {}    // starts loads, whose latency the main loop hides
  DEVICE void request(const Context&, Patch) {}  // one lane: starts TMA loads
  DEVICE void publish(const Context&) {}         // writes the warpgroup's memory
  DEVICE void stage(const Context&, Patch) {}    // writes the warp's buffer
  DEVICE void send(const Context&, Patch) {}     // one lane: starts TMA stores
  DEVICE void copy_out(const Context&, Patch) {}
  DEVICE void after_patches(const Context&) {}
};

// Every port has these parameters: the stored type, the graph's type, which entries of the kernel's
// `memories` and `maps` are its own, and its offset in whichever shared memory it uses.
#define PORT template <class T, class Value, int MEMORY, int MAP, int OFFSET>

// An operand that is the same along each row, or everywhere.
PORT struct PerRow : Port {
  T values[SLABS][2];

  DEVICE void before_sums(const Context& c) {
    UNROLL for (int slab = 0; slab < SLABS; slab++) {
      UNROLL for (int half = 0; half < 2; half++) {
        values[slab][half] = c.element<T>(MEMORY, min(c.row({slab}, 2 * half), c.p.m - 1), 0);
      }
    }
  }
  DEVICE T get(const Context&, Patch patch, int i) const { return values[patch.slab][i / 2 % 2]; }
};

// An operand that is the same down each column, such as a bias. It is converted once, into shared memory.
PORT struct PerColumn : Port {
  static constexpr int EACH = (WIDTH + 127) / 128;
  T loaded[EACH];

  DEVICE void before_sums(const Context& c) {
    UNROLL for (int j = 0; j < EACH; j++) {
      loaded[j] = c.element<T>(MEMORY, 0, min(c.place.column + 128 * j + c.group_thread(), c.p.n - 1));
    }
  }
  DEVICE void publish(const Context& c) {
    UNROLL for (int j = 0; j < EACH; j++) {
      const int column = 128 * j + c.group_thread();
      const u32 address = c.group_memory() + OFFSET + column * sizeof(Value);
      if (column < WIDTH) shared_at<Value>(address) = convert<Value>(loaded[j]);
    }
  }
  DEVICE Value get(const Context& c, Patch patch, int i) const {
    const int column = patch.column() + c.column_in_patch(i & ~1);
    const Pair<Value> pair = shared_at<Pair<Value>>(c.group_memory() + OFFSET + column * sizeof(Value));
    return pair.values[i % 2];
  }
};

// A full operand with aligned rows, fetched two patches ahead.
PORT struct TmaLoad : Port {
  DEVICE void request(const Context& c, Patch patch) {
    const u32 buffer = c.load_buffer(patch) + OFFSET;
    tma_load<2 + BATCH_AXES>(buffer, c.p.maps[MAP], c.corner(MEMORY, patch), c.load_barrier(patch));
  }
  DEVICE T get(const Context& c, Patch patch, int i) const {
    const u32 offset = buffer_offset<T>(c.row_in_patch(i), c.column_in_patch(i & ~1));
    const Pair<T> pair = shared_at<Pair<T>>(c.load_buffer(patch) + OFFSET + offset);
    return pair.values[i % 2];
  }
};

// A full operand with any strides.
PORT struct Gather : Port {
  DEVICE T get(const Context& c, Patch patch, int i) const {
    const int row = c.row(patch, i), column = c.column(patch, i);
    return row < c.p.m && column < c.p.n ? c.element<T>(MEMORY, row, column) : T{};
  }
};

// Outputs pass through shared memory, since a thread's own values lie too far apart to store well.
template <class T, class Value, int OFFSET> struct Staged : Port {
  Value values[VALUES];

  DEVICE void put(const Context& c, Patch, int i, Value value) {
    values[i] = c.place.is_past_the_groups ? Value(0) : value;
  }
  DEVICE void stage(const Context& c, Patch patch) {
    const u32 buffer = c.store_buffer(patch) + OFFSET;
    if constexpr (sizeof(T) == 2) {
      const auto pair = [&](int i) { return stored_pair<T>(values[i], values[i + 1]); };
      UNROLL for (int i = 0; i < VALUES; i += 8) {
        const u32 offset = buffer_offset<T>(c.lane % 16, 2 * i + c.lane / 16 * 8);
        store_matrices(buffer + offset, pair(i), pair(i + 2), pair(i + 4), pair(i + 6));
      }
    } else {
      UNROLL for (int i = 0; i < VALUES; i += 2) {
        const u32 address = buffer + buffer_offset<T>(c.row_in_patch(i), c.column_in_patch(i));
        if constexpr (sizeof(T) == 1) shared_at<u16>(address) = stored_pair<T>(values[i], values[i + 1]);
        else shared_at<Pair<T>>(address) = {{stored<T>(values[i]), stored<T>(values[i + 1])}};
      }
    }
  }
};

PORT struct TmaStore : Staged<T, Value, OFFSET> {
  DEVICE void send(const Context& c, Patch patch) {
    if (c.skips(MEMORY)) return;
    Coordinates corner = c.corner(MEMORY, patch);
    if constexpr (GROUPING == GROUPED_ROWS) corner = clipped(corner.at[0], corner.at[1], c.place.end_row);
    constexpr int RANK = GROUPING == GROUPED_ROWS ? CLIPPED_RANK : 2 + BATCH_AXES;
    tma_store<RANK>(c.p.maps[MAP], corner, c.store_buffer(patch) + OFFSET);
  }
};

// An output at any strides and alignment. Neighbouring lanes take neighbours along a row, or down a column.
template <class T, class Value, int MEMORY, int OFFSET, bool ALONG_ROWS> struct Scatter : Staged<T, Value, OFFSET> {
  DEVICE void copy_out(const Context& c, Patch patch) {
    constexpr int LANES_ACROSS = !ALONG_ROWS ? 2 : PATCH_N < 32 ? PATCH_N : 32, LANES_DOWN = 32 / LANES_ACROSS;
    if (c.skips(MEMORY)) return;
    const int lane_row = ALONG_ROWS ? c.lane / LANES_ACROSS : c.lane % LANES_DOWN;
    const int lane_column = ALONG_ROWS ? c.lane % LANES_ACROSS : c.lane / LANES_DOWN;
    const int first_row = c.warp_row(patch.slab) + lane_row;
    const int first_column = c.place.column + patch.column() + lane_column;
    const Memory& view = c.p.memories[MEMORY];
    char* const first = reinterpret_cast<char*>(&c.element<T>(MEMORY, first_row, first_column));
    // Reading everything first keeps each store from waiting for its own load.
    T staged[16 / LANES_DOWN][PATCH_N / LANES_ACROSS];
    UNROLL for (int row = 0; row < 16; row += LANES_DOWN) {
      UNROLL for (int column = 0; column < PATCH_N; column += LANES_ACROSS) {
        const u32 offset = buffer_offset<T>(lane_row + row, lane_column + column);
        staged[row / LANES_DOWN][column / LANES_ACROSS] = shared_at<T>(c.store_buffer(patch) + OFFSET + offset);
      }
    }
    UNROLL for (int row = 0; row < 16; row += LANES_DOWN) {
      UNROLL for (int column = 0; column < PATCH_N; column += LANES_ACROSS) {
        store_global_if(row < c.place.end_row - first_row & column < c.p.n - first_column,
                        first + row * view.row_stride + column * view.column_stride,
                        staged[row / LANES_DOWN][column / LANES_ACROSS]);
      }
    }
  }
};
PORT using ScatterRows = Scatter<T, Value, MEMORY, OFFSET, true>;
PORT using ScatterColumns = Scatter<T, Value, MEMORY, OFFSET, false>;
