// Where rows are reduced, a cluster takes a run of neighbouring tiles along N, so that each row's state stays in its
// registers. To `Work` a run is one tile. A ping-pong warpgroup takes every other tile, and has a state of its own.
#include "work.cuh"

// A tile's place among those that share a state. Each state ends in a slot of the row's partial results.
struct Link {
  bool is_first, is_last;
  int slot;  // -1 if all of its tiles lie past N
};

struct Runs : Work {
  u32 run = 0, position = 0, length = 0;
  Place origin;

  using Work::Work;

  DEVICE bool advance() {
    if constexpr (REDUCES_ROWS) {
      if (++position < length) return true;
      if (!Work::advance()) return false;
      origin = Work::place();
      run = u32(origin.column) / WIDTH >> (p.cluster_n - 1);
      const u32 across = u32(p.n + WIDTH * p.cluster_n - 1) / WIDTH >> (p.cluster_n - 1);
      position = 0, length = min(p.run_tiles, across - run * p.run_tiles);
      return true;
    } else {
      return Work::advance();
    }
  }

  DEVICE u32 column_of(u32 position) const { return ((run * p.run_tiles + position) * p.cluster_n + rank_n()) * WIDTH; }

  DEVICE Place place() const {
    Place place = REDUCES_ROWS ? origin : Work::place();
    if constexpr (REDUCES_ROWS) place.column = column_of(position);
    return place;
  }

  DEVICE Link link() const {
    constexpr u32 STATES = PING_PONG ? 2 : 1;
    const u32 state = position % STATES, slot = (run * min(STATES, p.run_tiles) + state) * p.cluster_n + rank_n();
    return {position < STATES, position + STATES >= length, column_of(state) < p.n ? int(slot) : -1};
  }
};
