// A warpgroup turns its sums the right way round in shared memory, PATCH_ROWS rows at a time, and runs the epilogue
// on neighbouring columns.
#include "stages.cuh"

constexpr int GROUP_COLUMNS = 64 * SLABS, GROUP_WIDTH = WIDTH / WARPGROUPS;
constexpr int PATCH_PITCH = (GROUP_COLUMNS + 4) * sizeof(float);
constexpr int GROUP_BARRIER = 1;  // one for each warpgroup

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
      asm volatile("st.shared.f32 [%0], %1;" ::"r"(to), "f"(sums[slab][each * PATCH_ROWS / 2 + value]) : "memory");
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

// The two buffers take turns, so that one barrier a patch is enough.
DEVICE void finish_tile(const Arguments& p, const Sums& sums, const Place& place, u32& turn, int warp, int lane) {
  constexpr u32 CHUNKS = GROUP_WIDTH / VECTOR, ROWS_AT_ONCE = 128 / CHUNKS;
  const u32 group = warp / 4, thread = warp % 4 * 32 + lane, column = thread % CHUNKS * VECTOR;
  const int rows = min(place.end_row - place.row, TILE_M);
  _Pragma("unroll 1") for (int patch = 0; patch * PATCH_ROWS < rows; patch++, turn ^= 1) {
    const u32 buffer = shared_base() + STAGING_AT + (2 * group + turn) * PATCH_ROWS * PATCH_PITCH;
    stage_patch(sums, patch, buffer, warp, lane);
    sync_threads(GROUP_BARRIER + group, 128);
    _Pragma("unroll 2") for (int first = 0; first < PATCH_ROWS; first += ROWS_AT_ONCE) {
      const int row = first + thread / CHUNKS;
      Chunk chunk;
      if constexpr (BATCH_AXES > 0) chunk.index[0] = place.outer[0];
      chunk.index[RANK - 2] = place.row + patch * PATCH_ROWS + row;
      chunk.index[LAST] = place.column + group * GROUP_WIDTH + column;
      chunk.clip(row < PATCH_ROWS && patch * PATCH_ROWS + row < rows, p.n);
      if (chunk.end == 0) continue;
      chunk.fetch(p.elementwise);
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
      if (GROUPING != UNGROUPED && place.is_past_the_groups) chunk.results = {};
      chunk.store(p.elementwise);
    }
  }
}
