// The cumulative ends of a grouped product's groups, which only the device knows.
#include "elements.cuh"

enum Grouping { UNGROUPED, GROUPED_ROWS, GROUPED_K };

struct GroupEnds {
  const char* base;
  i64 stride, is_wide;

  // Clamped, so that no offsets can reach outside the arrays.
  DEVICE i64 end_of(i64 group, i64 previous_end, i64 length) const {
    const char* address = base + group * stride;
    const i64 end = is_wide ? *reinterpret_cast<const i64*>(address) : *reinterpret_cast<const i32*>(address);
    return min(max(end, previous_end), length);
  }
};
