// Hopper's instructions, by name. Shared memory is addressed by 32-bit offsets throughout.
#include "elements.cuh"

DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

template <int COUNT> DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

DEVICE void sync_threads(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}
DEVICE void signal_threads(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Relaxed: only the barriers' initialisation must be seen, and `publish_barriers` has fenced that.
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

struct Barrier {
  u32 address;

  DEVICE void initialise(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  DEVICE void wait(u32 parity) const {
    asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}"
                 ::"r"(address), "r"(parity) : "memory");
  }
  DEVICE void expect(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  // Predicated, since a branch would end the run of wgmma that the compiler can keep in flight.
  DEVICE void arrive_in_block(u32 rank, bool condition) const {
    asm volatile("{.reg .pred p; .reg .b32 remote; setp.ne.u32 p, %2, 0;"
                 " @p mapa.shared::cluster.u32 remote, %0, %1; @p mbarrier.arrive.shared::cluster.b64 _, [remote];}"
                 ::"r"(address), "r"(rank), "r"(u32(condition)) : "memory");
  }
};

// Tells the producers of every block in the cluster that this warp has read a stage.
DEVICE void release(Barrier empty, int lane, bool condition = true) {
  empty.arrive_in_block(lane, condition & lane < gridDim.x);
}

DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// A position in a tensor map, innermost axis first. Only the first RANK entries count.
struct Coordinates { int at[5]; };

// `tail` follows the coordinates, which are operands 0 to 4; the map is operand 5, and the rest start at 6.
#define TENSOR_INSTRUCTION(RANK, head, middle, tail, map, c, ...)                                          \
  if constexpr (RANK == 2) TENSOR_ASM(head ".2d" middle "[%5, {%0, %1}]" tail, map, c, __VA_ARGS__);       \
  if constexpr (RANK == 3) TENSOR_ASM(head ".3d" middle "[%5, {%0, %1, %2}]" tail, map, c, __VA_ARGS__);   \
  if constexpr (RANK == 4) TENSOR_ASM(head ".4d" middle "[%5, {%0, %1, %2, %3}]" tail, map, c, __VA_ARGS__); \
  if constexpr (RANK == 5) TENSOR_ASM(head ".5d" middle "[%5, {%0, %1, %2, %3, %4}]" tail, map, c, __VA_ARGS__)
#define TENSOR_ASM(text, map, c, ...)                                                                \
  asm volatile(text ::"r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(c.at[3]), "r"(c.at[4]), "l"(&map), \
               __VA_ARGS__ : "memory")

template <int RANK> DEVICE void tma_load(u32 to, const TensorMap& map, Coordinates c, Barrier barrier) {
  TENSOR_INSTRUCTION(RANK, "cp.async.bulk.tensor", ".shared::cluster.global.mbarrier::complete_tx::bytes [%6], ",
                     ", [%7];", map, c, "r"(to), "r"(barrier.address));
}

// For data that will not be read again, and so should not push other data out of L2. An instruction of its
// own, since any policy, even evict_normal, slows the loads that many blocks share by a third.
template <int RANK> DEVICE void tma_load_once(u32 to, const TensorMap& map, Coordinates c, Barrier barrier) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  TENSOR_INSTRUCTION(RANK, "cp.async.bulk.tensor",
                     ".shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%6], ", ", [%7], %8;",
                     map, c, "r"(to), "r"(barrier.address), "l"(policy));
}

template <int RANK>
DEVICE void tma_multicast(u32 to, const TensorMap& map, Coordinates c, Barrier barrier, u16 blocks) {
  TENSOR_INSTRUCTION(RANK, "cp.async.bulk.tensor",
                     ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%6], ", ", [%7], %8;",
                     map, c, "r"(to), "r"(barrier.address), "h"(blocks));
}

template <int RANK> DEVICE void tma_prefetch(const TensorMap& map, Coordinates c) {
  TENSOR_INSTRUCTION(RANK, "cp.async.bulk.prefetch.tensor", ".L2.global ", ";", map, c, "n"(0));
}

template <int RANK> DEVICE void tma_store(const TensorMap& map, Coordinates c, u32 from) {
  TENSOR_INSTRUCTION(RANK, "cp.async.bulk.tensor", ".global.shared::cta.bulk_group ", ", [%6];", map, c, "r"(from));
}

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }
DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until all but the latest PENDING groups of stores have read their shared memory.
template <int PENDING> DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Orders this thread's ordinary accesses to shared memory before TMA's.
DEVICE void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Four matrices of 8 lines of 16 bytes. Each lane names one line, and gets 4 bytes of each matrix.
DEVICE void load_matrices(u32 from, u32& first, u32& second, u32& third, u32& fourth) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(first), "=r"(second), "=r"(third), "=r"(fourth) : "r"(from) : "memory");
}

DEVICE void store_matrices(u32 to, u32 first, u32 second, u32 third, u32 fourth) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(to), "r"(first), "r"(second), "r"(third), "r"(fourth) : "memory");
}

DEVICE u32 shared_base() {
  extern __shared__ __align__(1024) char shared[];
  return __cvta_generic_to_shared(shared);
}

template <class T> DEVICE T& shared_at(u32 address) { return *static_cast<T*>(__cvta_shared_to_generic(address)); }

// Where TMA puts the byte at `offset` of a box whose rows have ROW_BYTES, swizzled at that width.
template <int ROW_BYTES> DEVICE u32 swizzled(u32 offset) { return offset ^ (offset >> 7 & (ROW_BYTES / 16 - 1)) << 4; }

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The compiler does not know that wgmma is asynchronous: this keeps uses of a register on their side of a wait.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
DEVICE void pin(i32& x) { asm volatile("" : "+r"(x)::"memory"); }
DEVICE void pin(u32& x) { asm volatile("" : "+r"(x)::"memory"); }
template <class T, int COUNT> DEVICE void pin(T (&array)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; i++) pin(array[i]);
}

// A tile swizzled at the width of its lines, 32 to 128 bytes, which wgmma takes in groups of 8. Only the low word
// varies: the address and, for an operand that is not K-major, the distance to its next box, both in 16 bytes.
template <int LINE_BYTES> DEVICE u64 matrix_descriptor(u32 low) {
  constexpr u32 GROUP_STRIDE = 8 * LINE_BYTES / 16, SWIZZLE = (LINE_BYTES == 32 ? 3u : 128u / LINE_BYTES) << 30;
  u64 descriptor;
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(low), "n"(GROUP_STRIDE | SWIZZLE));
  return descriptor;
}

DEVICE void store_release(u64* to, u64 value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

DEVICE u64 load_acquire(const u64* from) {
  u64 value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

template <class T> DEVICE u32 subtract_pairs(u32 x, u32 y) {
  if constexpr (is_same<T, f16>) asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  else asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  return x;
}

// Predicated, where the compiler would branch round each store.
template <class T> DEVICE void store_global_if(bool condition, char* to, T value) {
#define STORE_IF(type, constraint, bits)                                           \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global." type " [%1], %2;}" \
               ::"r"(u32(condition)), "l"(to), constraint(bits) : "memory")
  if constexpr (sizeof(T) == 1) STORE_IF("u8", "h", u16(reinterpret_cast<u8&>(value)));
  if constexpr (sizeof(T) == 2) STORE_IF("u16", "h", reinterpret_cast<u16&>(value));
  if constexpr (sizeof(T) == 4) STORE_IF("u32", "r", reinterpret_cast<u32&>(value));
  if constexpr (sizeof(T) == 8) STORE_IF("u64", "l", reinterpret_cast<u64&>(value));
#undef STORE_IF
}
