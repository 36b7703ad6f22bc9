// Writes each float32 as three bfloat16: x = first + second / 128 + third / 128².
#include "activations.cuh"

struct Arguments {
  const char* source;
  char* pieces;
  i64 source_strides[3], piece_strides[4];  // two batch axes, (the piece,) and the row
  i64 batch_inner, rows, quads_in_row, quads;
};

// Rounds two values, and leaves what remains of them, scaled so that it cannot underflow.
// The largest float32 would round to infinity, so the first piece is bounded. A true infinity survives in the rest.
DEVICE u32 take_piece(float& x, float& y, bool is_first) {
  constexpr float LARGEST = 0x1.fep127f;
  const auto bounded = [=](float v) { return is_first ? op::minimum(op::maximum(v, -LARGEST), LARGEST) : v; };
  const u32 pair = pack_pair<bf16>(bounded(x), bounded(y));
  x = (x - __uint_as_float(pair << 16)) * 128.0f;
  y = (y - __uint_as_float(pair & 0xffff0000)) * 128.0f;
  return pair;
}

// Rows start on 16 bytes, so a row's last quad may be read whole; the pieces' rows are padded.
extern "C" __global__ void __launch_bounds__(256) KERNEL_NAME(const __grid_constant__ Arguments p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const i64 index = blockIdx.x * 256ll + threadIdx.x;
  if (index >= p.quads) return;
  const i64 quad = index % p.quads_in_row, line = index / p.quads_in_row, row = line % p.rows, matrix = line / p.rows;
  const i64 outer = matrix / p.batch_inner, inner = matrix % p.batch_inner;
  const char* from = p.source + outer * p.source_strides[0] + inner * p.source_strides[1] + row * p.source_strides[2];
  char* to = p.pieces + outer * p.piece_strides[0] + inner * p.piece_strides[1] + row * p.piece_strides[3];
  float4 x = reinterpret_cast<const float4*>(from)[quad];
  UNROLL for (int piece = 0; piece < 3; piece++) {
    const uint2 four = {take_piece(x.x, x.y, piece == 0), take_piece(x.z, x.w, piece == 0)};
    reinterpret_cast<uint2*>(to + piece * p.piece_strides[2])[quad] = four;
  }
}
