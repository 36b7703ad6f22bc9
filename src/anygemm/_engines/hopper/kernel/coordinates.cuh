// Where a tile lies in a tensor map.
#include "runs.cuh"

DEVICE int shift_back(int origin, int loaded, int size) { return min(max(origin + loaded - size, 0), origin) & ~7; }

// TMA fills a line that is out of bounds four times as slowly as it loads one. So a K-major tile that
// overhangs is loaded from this many lines earlier, and wgmma starts as far into it.
struct ShiftedPlace : Place { int a_shift, b_shift; };

DEVICE ShiftedPlace shifted_place(const Runs& work) {
  const Place place = work.place();
  return {place, A_K_MAJOR ? shift_back(place.row, work.p.a_rows, work.p.m) : 0,
          B_K_MAJOR ? shift_back(place.column, work.p.b_columns, work.p.n) : 0};
}

// TMA clips a box at the end of an axis, but a group can end anywhere. So a grouped view's map has 2^30 lines,
// and a box starts so near their end that it is clipped at the group's. A second axis of the same stride adds
// the true line, and a third takes the 2^30 lines off again, by wrapping round the 64-bit address.
constexpr int CLIPPED_RANK = 4;
DEVICE Coordinates clipped(int inner, int line, int end) {
  constexpr int LINES = 1 << 30;
  const int kept = min(max(end - line, 0), 256);
  return {{inner, LINES - kept, line + kept, LINES}};
}

DEVICE Coordinates coordinates(const Memory& memory, int inner, int line, const Place& place) {
  Coordinates c = {{inner, line}};
  UNROLL for (int axis = 0; axis < FACTOR_RANK - 2; axis++) {
    c.at[2 + axis] = memory.outer_strides[axis] ? place.outer[axis] : 0;
  }
  return c;
}
