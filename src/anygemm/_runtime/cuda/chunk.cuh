// The elementwise part of a kernel: fetch the operands, evaluate the graph, store the outputs.
#include "generated_constants.cuh"
#include "generated_epilogue.cuh"
#include "indexing.cuh"
#include "pack.cuh"

constexpr int PORTS = OPERANDS + OUTPUTS, LAST = RANK - 1;

struct PortView : View<RANK> {
  i64 low, high;  // the range of bytes that the view spans, from `base`
};

struct Elementwise {
  PortView ports[PORTS];
  Number numbers[NUMBERS ? NUMBERS : 1];
};

template <int BEGIN, int END, class Visit> DEVICE void each_port(Visit visit) {
  if constexpr (BEGIN < END) {
    visit(Port<BEGIN>{});
    each_port<BEGIN + 1, END>(visit);
  }
}

template <class Visit> DEVICE void each_operand(Visit visit) { each_port<0, OPERANDS>(visit); }
template <class Visit> DEVICE void each_output(Visit visit) { each_port<OPERANDS, PORTS>(visit); }

// A tuple with one `Of<Port<I>>` for each port from BEGIN to END, indexed by the port.
template <template <class> class Of, int BEGIN, int END> struct PerPort : PerPort<Of, BEGIN + 1, END> {
  Of<Port<BEGIN>> item;
  using PerPort<Of, BEGIN + 1, END>::operator[];
  DEVICE auto& operator[](Port<BEGIN>) { return item; }
};

template <template <class> class Of, int END> struct PerPort<Of, END, END> {
  DEVICE void operator[](Port<END>*) {}
};

// Up to VECTOR elements of one operand. Fetching and unpacking are apart, so that loads overlap.
template <class P> struct Fetched {
  using Elements = Pack<typename P::Stored, VECTOR>;
  static constexpr int SIZE = sizeof(typename P::Stored);
  Elements low, high;
  u32 skew;

  DEVICE void fetch(const PortView& view, const char* first, i64 stride, int begin, int end) {
    if constexpr (P::ACCESS == STRIDED) {
      low = Elements::gather(first, stride, begin, end);
    } else if constexpr (P::ACCESS == BROADCAST) {
      low = Elements::gather(first, 0, 0, begin < end);
    } else if constexpr (P::ACCESS == ALIGNED) {
      low = begin == 0 && end == VECTOR ? Elements::load(first) : granule(view, first, begin, end);
    } else {
      skew = u64(first) % Elements::BYTES;
      begin += skew / SIZE, end += skew / SIZE;
      low = granule(view, first - skew, begin, end);
      high = granule(view, first - skew + Elements::BYTES, begin - VECTOR, end - VECTOR);
    }
  }

  DEVICE Elements elements() const {
    return P::STAGED ? low : unskewed();  // a staged operand was shifted on its way to shared memory
  }

  DEVICE Elements unskewed() const {
    if constexpr (P::ACCESS == SHIFTED) return Elements::straddling(low, high, skew);
    else return low;
  }

  // One wide load, unless it would hold no wanted element or stick out of the array.
  static DEVICE Elements granule(const PortView& view, const char* first, int begin, int end) {
    if (max(begin, 0) >= min(end, VECTOR)) return {};
    if (first >= view.base + view.low && first <= view.base + (view.high - Elements::BYTES)) {
      return Elements::load(first);
    }
    return Elements::gather(first, SIZE, begin, end);
  }
};

template <class P> using Results = typename P::Value[VECTOR];

struct NoProduct {
  DEVICE void* operator()(int) const { return nullptr; }
};

// VECTOR neighbours along the last axis, from `index` on, of which those from `begin` to `end` exist.
struct Chunk {
  i64 index[RANK];
  int begin = 0, end = VECTOR;
  PerPort<Fetched, 0, OPERANDS> operands;
  PerPort<Results, OPERANDS, PORTS> results;

  DEVICE void clip(bool exists, i64 columns) {
    end = exists ? int(max(min(columns - index[LAST], i64(VECTOR)), 0ll)) : 0;
  }

  DEVICE void fetch(const Elementwise& elementwise) {
    each_operand([&](auto port) {
      const PortView& view = elementwise.ports[port.INDEX];
      if constexpr (!port.STAGED) operands[port].fetch(view, view.at(index), view.strides[LAST], begin, end);
    });
  }

  // `sums(i)` gives the product's parts at element i.
  template <class Sums = NoProduct> DEVICE void evaluate(const Elementwise& elementwise, Sums sums = {}) {
    UNROLL for (int i = 0; i < VECTOR; ++i) {
      const auto operand = [&](auto port) { return operands[port].elements()[port.ACCESS == BROADCAST ? 0 : i]; };
      epilogue(sums(i), elementwise.numbers, operand, [&](auto port, auto value) { results[port][i] = value; });
    }
  }

  // Reductions are left to the caller.
  DEVICE void store(const Elementwise& elementwise) {
    each_output([&](auto port) {
      if constexpr (!port.REDUCES) {
        const PortView& view = elementwise.ports[port.INDEX];
        using Stored = typename decltype(port)::Stored;
        const auto pack = Pack<Stored, VECTOR>::rounded(results[port]);
        if constexpr (port.ACCESS != ALIGNED) pack.scatter(view.at(index), view.strides[LAST], begin, end);
        else if (begin == 0 && end == VECTOR) pack.store(view.at(index));
        else pack.scatter(view.at(index), sizeof(Stored), begin, end);
      }
    });
  }
};
