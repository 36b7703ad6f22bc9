// Which tiles and steps of K each block takes.
#include "arguments.cuh"  // each kernel has its own

struct Place {
  int row, column;
  int outer[3];
  int end_row;
  bool is_past_the_groups;
  bool is_on_the_diagonal;  // of a symmetric product: whether its cluster's square lies on the diagonal
};

// Visits this cluster's items: its share of the streamed tiles, then whole tiles in turn.
//
// A streamed tile is finished by the cluster that has its last step. Shares are walked backwards, so a
// cluster first does the one item that another waits for, and only ever waits for clusters launched before
// it. That cannot deadlock, however few are resident.
struct Work {
  const Arguments& p;
  const u32 cluster, rank;
  u32 stream_end, next_whole;
  u32 tile, first_step, end_step;
  // The group that `tile` lies in: its rows or terms, and its tiles.
  int group = -1, begin = 0, end = 0;
  u32 tiles_m, first_tile = 0, end_tile = 0;

  DEVICE explicit Work(const Arguments& p) : p(p), cluster(blockIdx.y), rank(blockIdx.x) {
    stream_end = min((cluster + 1) * p.stream_share, u32(p.streamed_tiles * p.steps));
    next_whole = p.streamed_tiles + cluster;
    tiles_m = p.tiles_m;
    if constexpr (GROUPING != UNGROUPED) wait_for_previous_kernel();
  }

  DEVICE bool advance() {
    const u32 stream_begin = cluster * p.stream_share;
    if (GROUPING == UNGROUPED && stream_end > stream_begin) {
      tile = (stream_end - 1) / p.steps;
      const u32 origin = tile * p.steps;
      first_step = max(stream_begin, origin) - origin;
      end_step = stream_end - origin;
      stream_end = origin + first_step;
      return true;
    }
    tile = next_whole, first_step = 0, end_step = p.steps;
    next_whole += gridDim.y;
    return GROUPING == UNGROUPED ? tile < p.tiles : find_group();
  }

  // Tiles only go up, so each thread reads each end once. Rows past the last end are one group more.
  DEVICE bool find_group() {
    while (tile >= end_tile) {
      if (++group == p.batch_sizes[0] + (GROUPING == GROUPED_ROWS)) return false;
      begin = end;
      end = is_past_the_groups() ? p.m : p.ends.end_of(group, begin, GROUPING == GROUPED_K ? p.k : p.m);
      if constexpr (GROUPING == GROUPED_ROWS) {
        tiles_m = u32(end - begin + TILE_M * p.cluster_m - 1) / TILE_M >> (p.cluster_m - 1);
      }
      first_tile = end_tile;
      end_tile += tiles_m * p.tiles_n;
    }
    // A main loop takes at least one step. That of an empty group of K loads only zeros.
    if constexpr (GROUPING == GROUPED_K) end_step = max((end - begin + TILE_K - 1) / TILE_K, 1);
    if (is_past_the_groups()) end_step = 1;
    return true;
  }

  DEVICE bool is_past_the_groups() const { return GROUPING == GROUPED_ROWS && group == p.batch_sizes[0]; }
  DEVICE bool finishes_tile() const { return GROUPING != UNGROUPED || end_step == p.steps; }

  DEVICE int steps() const { return end_step - first_step; }
  DEVICE u32 first_contributor() const { return tile * p.steps / p.stream_share; }
  DEVICE u32 rank_m() const { return rank & (p.cluster_m - 1); }
  DEVICE u32 rank_n() const { return rank >> (p.cluster_m - 1); }  // a cluster is one or two blocks high

  DEVICE Place place() const {
    Place place = {};
    place.end_row = GROUPING == GROUPED_ROWS ? end : p.m;
    place.is_past_the_groups = is_past_the_groups();
    u32 index = tile - first_tile;
    if constexpr (GROUPING != UNGROUPED) {
      place.outer[0] = group - is_past_the_groups();
    } else if constexpr (BATCH_AXES > 0) {
      const u32 per_matrix = p.tiles_m * p.tiles_n;
      u32 matrix = index / per_matrix;
      index -= matrix * per_matrix;
      UNROLL for (int axis = BATCH_AXES - 1; axis > 0; axis--) {
        place.outer[axis] = matrix % p.batch_sizes[axis];
        matrix /= p.batch_sizes[axis];
      }
      place.outer[0] = matrix;
    }
    const u32 band = index / (p.band * p.tiles_n), within = index - band * p.band * p.tiles_n;
    const u32 height = min(p.band, tiles_m - band * p.band), across = within / height;
    u32 column = band & 1 ? p.tiles_n - 1 - across : across;  // turn round at the end of each band
    u32 row = band * p.band + within - across * height;
    if constexpr (FOLDS) {
      // The lower triangle is folded into a rectangle. Its bottom half stays in place, and its top half is rotated
      // by 180 degrees into the gap above the diagonal.
      row += p.tiles_n / 2;
      const bool is_turned = column > row;
      row = is_turned ? p.tiles_n - 2 - row : row;
      column = is_turned ? p.tiles_n - 1 - column : column;
      place.is_on_the_diagonal = row == column;
    }
    place.row = (row * p.cluster_m + rank_m()) * TILE_M;
    if constexpr (GROUPING == GROUPED_ROWS) place.row += begin;
    place.column = (column * p.cluster_n + rank_n()) * WIDTH;
    return place;
  }
};
