// The machine instructions that only this kernel uses.
#pragma once
#include "hopper.cuh"

using namespace hopper;

// Weights are read once, so they should leave L2 before the activations do.
DEVICE void stream_load(uint32_t to, const void* from, uint32_t barrier, int bytes) {
  asm volatile("{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
               " cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %3, [%2], policy;}"
               ::"r"(to), "l"(from), "r"(barrier), "r"(bytes) : "memory");
}

// Holds the barrier's phase open until the word has landed.
DEVICE void copy_word(uint32_t to, const void* from, uint32_t barrier) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.mbarrier.arrive.shared::cta.b64 [%2];"
               ::"r"(to), "l"(from), "r"(barrier) : "memory");
}

DEVICE void prefetch_to_l2(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

// CUDA reports this as an illegal address. A trap would hold every warp to the registers that the block starts with.
DEVICE void abort_kernel() { asm volatile("st.volatile.global.u32 [%0], 0;" ::"l"(0ll)); }

DEVICE bool phase_ended(uint32_t barrier, int parity) {
  uint32_t done;
  asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
               : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
  return done;
}

DEVICE unsigned load_acquire(const unsigned* from) {
  unsigned value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

DEVICE void increment_release(unsigned* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

DEVICE uint64_t now_ns() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time)::"memory");
  return time;
}

DEVICE void load_matrices_transposed(uint32_t (&r)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(row) : "memory");
}

// d (16 x 8) += a (16 x 16) b (16 x 8). Lane 4g + t holds rows g (a0, a2, d0, d1) and g + 8, and column g of b.
template <bool FP16>
DEVICE void mma(float (&d)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1) {
#define MMA(TYPE) \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32" \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (FP16) MMA("f16");
  else MMA("bf16");
}

// The two FP8 values in the low half of `pair`, as FP16.
DEVICE uint32_t widen_fp8(uint32_t pair) {
  uint32_t wide;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(uint16_t(pair)));
  return wide;
}

DEVICE uint16_t pack_fp8(float low, float high) {
  uint16_t packed;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(packed) : "f"(low), "f"(high));
  return packed;
}

DEVICE uint32_t fp16_to_bf16(uint32_t pair) {
  asm("{.reg .f16 a, b; .reg .f32 x, y; mov.b32 {a, b}, %0; cvt.f32.f16 x, a; cvt.f32.f16 y, b;"
      " cvt.rn.bf16x2.f32 %0, y, x;}" : "+r"(pair));
  return pair;
}

DEVICE uint32_t pack_fp16(float low, float high) {
  uint32_t packed;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(packed) : "f"(low), "f"(high));
  return packed;
}
