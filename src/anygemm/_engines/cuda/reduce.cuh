// A map whose reductions all run over the same axes. A team owns one result, or VECTOR of them when the
// last axis is kept (INTERLEAVED). Axes come as [reduced, kept] then, and as [kept, reduced] otherwise.
// With SPLIT, the first kept axis tells which stretch of the reduced axes the team covers.
#include "chunk.cuh"
#include "teams.cuh"

constexpr int KEPT = INTERLEAVED ? RANK - KEPT_RANK : 0, REDUCED = INTERLEAVED ? 0 : KEPT_RANK;
constexpr int OWNED = INTERLEAVED ? VECTOR : 1;

struct Parameters {
  Elementwise elementwise;
  Divisor sizes[RANK];  // the last counts chunks
  i64 teams, steps, steps_per_split, columns, log2_lanes;
};

template <class P> using Totals = typename P::Value[OWNED];

template <class Visit> DEVICE void each_reduction(Visit visit) {
  each_output([&](auto port) {
    if constexpr (port.REDUCES) visit(port, typename decltype(port)::Reducer{});
  });
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ Parameters p) {
  __shared__ uint4 shared[THREADS * OWNED * WIDEST_RESULT / 16];
  let_next_kernel_start();
  const Teams teams(p.log2_lanes);
  const u64 first_team = u64(blockIdx.x) * teams.count;
  i64 kept[RANK];
  unravel<KEPT, KEPT + KEPT_RANK>(first_team + teams.own, p.sizes, kept);
  const i64 begin = SPLIT ? kept[KEPT] * p.steps_per_split : 0;
  const i64 end = first_team + teams.own < p.teams ? min(begin + p.steps_per_split, p.steps) : 0;

  PerPort<Totals, OPERANDS, PORTS> totals;
  each_reduction([&](auto port, auto combine) {
    using Value = typename decltype(port)::Value;
    UNROLL for (Value& total : totals[port]) total = combine.start();
  });
  wait_for_previous_kernel();

  _Pragma("unroll 1") for (i64 step = begin + teams.lane; step < end; step += DEPTH * teams.lanes) {
    Chunk chunks[DEPTH];
    UNROLL for (int d = 0; d < DEPTH; ++d) {
      Chunk& chunk = chunks[d];
      UNROLL for (int axis = KEPT; axis < KEPT + KEPT_RANK; ++axis) chunk.index[axis] = kept[axis];
      unravel<REDUCED, REDUCED + RANK - KEPT_RANK>(step + d * teams.lanes, p.sizes, chunk.index);
      chunk.index[LAST] *= VECTOR;
      chunk.clip(step + d * teams.lanes < end, p.columns);
      chunk.fetch(p.elementwise);
    }
    UNROLL for (Chunk& chunk : chunks) {
      chunk.evaluate(p.elementwise);
      chunk.store(p.elementwise);
      each_reduction([&](auto port, auto combine) {
        UNROLL for (int i = 0; i < VECTOR; ++i) {
          auto& total = totals[port][i % OWNED];
          if (i < chunk.end) total = combine(total, chunk.results[port][i]);
        }
      });
    }
  }

  each_reduction([&](auto port, auto combine) {
    using P = decltype(port);
    auto* published = reinterpret_cast<typename P::Value*>(shared);
    teams.publish(totals[port], published, combine);
    __syncthreads();
    _Pragma("unroll 1") for (u32 item = threadIdx.x; item < teams.count * OWNED; item += THREADS) {
      i64 index[RANK] = {};
      unravel<KEPT, KEPT + KEPT_RANK>(first_team + item / OWNED, p.sizes, index);
      index[LAST] = index[LAST] * VECTOR + item % OWNED;
      if (first_team + item / OWNED < p.teams && index[LAST] < p.columns) {
        auto* result = reinterpret_cast<typename P::Stored*>(p.elementwise.ports[P::INDEX].at(index));
        *result = stored<typename P::Stored>(teams.total<OWNED>(published, item, combine));
      }
    }
    __syncthreads();
  });
}
