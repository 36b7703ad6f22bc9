// A warpgroup turns its sums the right way round in shared memory, PATCH_ROWS rows at a time, and runs the epilogue
// on neighbouring columns.
#include "stages.cuh"

constexpr int GROUP_COLUMNS = 64 * SLABS, GROUP_WIDTH = WIDTH / WARPGROUPS;
constexpr int PATCH_PITCH = (GROUP_COLUMNS + 4) * sizeof(float);

// Odd fours of columns lie after the even ones, so that neither the writes nor the reads meet in a bank.
DEVICE u32 staged_at(u32 row, u32 column) {
  return row * PATCH_PITCH + (column / 4 % 2 * (GROUP_COLUMNS / 2 + 4) + column / 8 * 4 + column % 4) * sizeof(float);
}

DEVICE void stage_patch(const Sums& sums, int patch, u32 buffer, int warp, int lane) {
  const u32 first = buffer + staged_at(lane % 4 * 2, warp % 4 * 16 + lane / 4);
  // Registers cannot be indexed, so each patch has a branch of its own.
  UNROLL for (int each = 0; each < TILE_M / PATCH_ROWS; each++) {
    if (each != patch) continue;
    UNROLL for (int i = 0; i < SLABS * PATCH_ROWS / 2; i++) {
      const int slab = i / (PATCH_ROWS / 2), value = i % (PATCH_ROWS / 2);
      const u32 to = first + staged_at(value / 4 * 8 + value % 2, slab * 64 + value / 2 % 2 * 8);
      asm volatile("st.shared.f32 [%0], %1;" ::"r"(to), "f"(sums[slab][each * PATCH_ROWS / 2 + (value ^ SWAP)]) : "memory");
    }
  }
}

template <int COUNT> DEVICE void read_staged(u32 buffer, u32 row, u32 column, float (&values)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; i += COUNT % 4 ? 1 : 4) {
    const u32 from = buffer + staged_at(row, column + i);
    if constexpr (COUNT % 4) {
      values[i] = shared_at<float>(from);
    } else {
      const float4 four = shared_at<float4>(from);
      values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
  }
}

DEVICE void evaluate(const Arguments& p, Chunk& chunk, u32 buffer, u32 row, u32 column) {
  float staged[SEGMENTS][VECTOR * SPACING], parts[PARTS];
  UNROLL for (int segment = 0; segment < SEGMENTS; segment++) {
    read_staged(buffer, row, segment * GROUP_WIDTH + column * SPACING, staged[segment]);
  }
  chunk.evaluate(p.elementwise, [&](int i) {
    UNROLL for (int part = 0; part < PARTS; part++) {
      parts[part] = SPACING > 1 ? staged[0][i * SPACING + (PART_PLACES >> 2 * part & 3)] : staged[part % SEGMENTS][i];
    }
    return parts;
  });
}

constexpr int CHUNKS_ACROSS = GROUP_WIDTH / VECTOR, CHUNKS_DOWN = 128 / CHUNKS_ACROSS;

// COUNT of a thread's chunks, from `row` of the patch down. `corner` is the one in the patch's first row.
template <int COUNT>
DEVICE void finish_chunks(const Arguments& p, const Chunk& corner, bool is_zero, u32 buffer, int row, u32 column) {
  Chunk chunks[COUNT];
  UNROLL for (int i = 0; i < COUNT; i++) {
    chunks[i] = corner;
    chunks[i].index[RANK - 2] += row + i * CHUNKS_DOWN;
    chunks[i].fetch(p.elementwise);
  }
  UNROLL for (int i = 0; i < COUNT; i++) evaluate(p, chunks[i], buffer, row + i * CHUNKS_DOWN, column);
  UNROLL for (Chunk& chunk : chunks) {
    if (is_zero) chunk.results = {};
    chunk.store(p.elementwise);
  }
}

// The two buffers take turns, so that one barrier a patch is enough.
DEVICE void finish_tile(const Arguments& p, const Sums& sums, const Place& place, u32& turn, int warp, int lane) {
  // With so few warps, a thread must overlap its own chunks. Those of a whole patch need no branches.
  constexpr int IN_A_PATCH = PATCH_ROWS / CHUNKS_DOWN, MOST = PORTS <= 3 ? 4 : 2;
  constexpr int TOGETHER = IN_A_PATCH < MOST ? IN_A_PATCH : MOST;
  const u32 group = warp / 4, thread = warp % 4 * 32 + lane, column = thread % CHUNKS_ACROSS * VECTOR;
  const int rows = min(place.end_row - place.row, TILE_M), first_column = place.column + group * GROUP_WIDTH;
  const bool is_zero = GROUPING != UNGROUPED && place.is_past_the_groups;
  _Pragma("unroll 1") for (int patch = 0; patch * PATCH_ROWS < rows; patch++, turn ^= 1) {
    const u32 buffer = shared_base() + STAGING_AT + (2 * group + turn) * PATCH_ROWS * PATCH_PITCH;
    const int height = min(rows - patch * PATCH_ROWS, PATCH_ROWS);
    stage_patch(sums, patch, buffer, warp, lane);
    Chunk corner;
    if constexpr (BATCH_AXES > 0) corner.index[0] = place.outer[0];
    corner.index[RANK - 2] = place.row + patch * PATCH_ROWS, corner.index[LAST] = first_column + column;
    sync_threads(GROUP_BARRIER + group, 128);
    if constexpr (TOGETHER > 1) {
      if (height == PATCH_ROWS && first_column + GROUP_WIDTH <= p.n) {
        _Pragma("unroll 1") for (int first = 0; first < PATCH_ROWS; first += TOGETHER * CHUNKS_DOWN) {
          finish_chunks<TOGETHER>(p, corner, is_zero, buffer, first + thread / CHUNKS_ACROSS, column);
        }
        continue;
      }
    }
    corner.clip(true, p.n);
    _Pragma("unroll 1") for (int row = thread / CHUNKS_ACROSS; row < height && corner.end > 0; row += CHUNKS_DOWN) {
      finish_chunks<1>(p, corner, is_zero, buffer, row, column);
    }
  }
}
