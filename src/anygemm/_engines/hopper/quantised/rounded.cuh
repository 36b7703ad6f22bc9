// How an `a` that is rounded to 8 bits is held. A value is its code, times its block's ratio, times its row's scale.
//
// Ratios are (blocks, rows), and the rows' scales follow as one block more. Both are kept as their difference in bits
// from 1, so that the zeros which TMA fills in read as 1. Totals are (rows, blocks), in units of the row's scale.
#include "elements.cuh"

constexpr u32 BITS_OF_ONE = 0x3f800000;
constexpr int STEPS_OF_TOTALS = 8;  // the terms of one wgmma in TF32

DEVICE u32 round_to_tf32(float x) {
  u32 rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
  return rounded;
}
