// Hopper's instructions as functions. Shared memory is named by 32-bit addresses throughout.
#pragma once
#include <cuda.h>
#include <cuda_runtime.h>
#include <stdint.h>

#define DEVICE __device__ __forceinline__
// For launchers, which return an error's text or null.
#define CUDA_TRY(call) \
  if (cudaError_t status = (call)) return cudaGetErrorString(status)

namespace hopper {

DEVICE uint32_t shared_address(const void* pointer) { return uint32_t(__cvta_generic_to_shared(pointer)); }

// Where the 128-byte swizzle puts a 16-byte chunk, in a tile of 128-byte rows that is aligned to 1024 bytes.
DEVICE uint32_t swizzled(int row, int chunk) { return row * 128 + ((chunk ^ row) & 7) * 16; }

// The shuffle tells the compiler that the whole warp agrees, so it can use the uniform registers.
DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

template <int COUNT> DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void shed_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Barriers

DEVICE void named_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEVICE void named_arrive(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// Goes between ordinary stores to shared memory (or mbarrier_init) and their use by wgmma or the copy engine.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void mbarrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// A branch in place of `when` would cost the code after it the uniform registers.
DEVICE void mbarrier_arrive(uint32_t barrier, bool when = true) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}"
               ::"r"(barrier), "r"(int(when)) : "memory");
}

// Arrives, and holds the phase open until copies have delivered this many bytes.
DEVICE void mbarrier_expect(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Arrives once this thread's earlier cp.async copies have landed.
DEVICE void mbarrier_arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Waits for the end of the phase with this parity; a fresh barrier lets parity 1 through.
// Build with -DBOUNDED_WAITS=1 while changing a kernel: a deadlock then traps within seconds, at a cost in spills.
DEVICE void mbarrier_wait(uint32_t barrier, int parity) {
  uint32_t done;
#if BOUNDED_WAITS
  const long long start = clock64();
#endif
  do {
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
#if BOUNDED_WAITS
    if (!done && clock64() - start > 4000000000ll) __trap();
#endif
  } while (!done);
}

// Copies

// Describes a tensor to the copy engine, innermost dimension first; `stride_bytes` omits that dimension. Boxes land
// with the 128-byte swizzle, and what lies outside the tensor reads as zero. Returns an error's text or null.
inline const char* tensor_map(CUtensorMap* map, const void* data, int element_bytes, int rank, const uint64_t* sizes,
                              const uint64_t* stride_bytes, const uint32_t* box) {
  static void* encode = nullptr;
  if (!encode) CUDA_TRY(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault));
  const uint32_t steps[5] = {1, 1, 1, 1, 1};
  const CUresult failed = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encode)(
      map, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, rank,
      const_cast<void*>(data), sizes, stride_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return failed ? "the copy engine refused a tensor's address, shape or strides" : nullptr;
}

DEVICE void tma_load(uint32_t to, const CUtensorMap* map, uint32_t barrier, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5, %6}], [%2];"
               ::"r"(to), "l"(map), "r"(barrier), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
}

DEVICE void bulk_load(uint32_t to, const void* from, uint32_t barrier, int bytes) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %3, [%2];"
               ::"r"(to), "l"(from), "r"(barrier), "r"(bytes) : "memory");
}

// Four matrices of 8 rows of 16 bytes; lane i gives the address of row i % 8 of matrix i / 8.
DEVICE void load_matrices(uint32_t (&r)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(row) : "memory");
}

DEVICE void store_matrices(uint32_t row, const uint32_t (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(row), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
}

// Arithmetic

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE uint32_t pack_bf16(float low, float high) {
  uint32_t packed;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(packed) : "f"(low), "f"(high));
  return packed;
}

// Warpgroup matrix products

// An operand in shared memory. Adding bytes / 16 to the result moves it.
//   Swizzled, K contiguous:  `stride_bytes` between groups of 8 rows (1024); `leading_bytes` is unused.
//   Swizzled, transposed:    `stride_bytes` between groups of 8 along K (1024); `leading_bytes` between 64 columns.
//   Plain, K contiguous:     `stride_bytes` between groups of 8 rows; `leading_bytes` between 16 bytes along K.
DEVICE uint64_t descriptor(uint32_t address, int leading_bytes = 16, int stride_bytes = 1024, bool swizzle = true) {
  const uint32_t low = (address & 0x3ffff) >> 4 | leading_bytes >> 4 << 16, high = stride_bytes >> 4 | swizzle << 30;
  return uint64_t(high) << 32 | low;
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving work on these registers across a wgmma_fence or a wgmma_wait.
template <int COUNT> DEVICE void pin(float (&r)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(r[i])::"memory");
}

template <int COUNT> DEVICE void pin(uint32_t (&r)[COUNT][4]) {
#pragma unroll
  for (int i = 0; i < COUNT * 4; ++i) asm volatile("" : "+r"(r[i / 4][i % 4])::"memory");
}

// Inline assembly wants each accumulator spelled out.
#define REGS_4 "%0,%1,%2,%3"
#define REGS_8 REGS_4 ",%4,%5,%6,%7"
#define REGS_16 REGS_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define REGS_24 REGS_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define REGS_32 REGS_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define REGS_40 REGS_32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define REGS_48 REGS_40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define REGS_56 REGS_48 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define REGS_64 REGS_56 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define REGS_68 REGS_64 ",%64,%65,%66,%67"
#define REGS_72 REGS_68 ",%68,%69,%70,%71"
#define REGS_80 REGS_72 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define REGS_88 REGS_80 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define REGS_96 REGS_88 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define REGS_104 REGS_96 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define REGS_112 REGS_104 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define REGS_120 REGS_112 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define REGS_128 REGS_120 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define ACCS_AT(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define ACCS_4 ACCS_AT(0)
#define ACCS_8 ACCS_4, ACCS_AT(4)
#define ACCS_16 ACCS_8, ACCS_AT(8), ACCS_AT(12)
#define ACCS_24 ACCS_16, ACCS_AT(16), ACCS_AT(20)
#define ACCS_32 ACCS_24, ACCS_AT(24), ACCS_AT(28)
#define ACCS_40 ACCS_32, ACCS_AT(32), ACCS_AT(36)
#define ACCS_48 ACCS_40, ACCS_AT(40), ACCS_AT(44)
#define ACCS_56 ACCS_48, ACCS_AT(48), ACCS_AT(52)
#define ACCS_64 ACCS_56, ACCS_AT(56), ACCS_AT(60)
#define ACCS_68 ACCS_64, ACCS_AT(64)
#define ACCS_72 ACCS_68, ACCS_AT(68)
#define ACCS_80 ACCS_72, ACCS_AT(72), ACCS_AT(76)
#define ACCS_88 ACCS_80, ACCS_AT(80), ACCS_AT(84)
#define ACCS_96 ACCS_88, ACCS_AT(88), ACCS_AT(92)
#define ACCS_104 ACCS_96, ACCS_AT(96), ACCS_AT(100)
#define ACCS_112 ACCS_104, ACCS_AT(104), ACCS_AT(108)
#define ACCS_120 ACCS_112, ACCS_AT(112), ACCS_AT(116)
#define ACCS_128 ACCS_120, ACCS_AT(120), ACCS_AT(124)

// d (64 x N) = a (64 x 32 bytes) b (32 bytes x N) + (accumulate ? d : 0), in BF16 or FP8 (e4m3). The size of d picks N.
// a is a descriptor or four registers. Only BF16 operands in shared memory can be transposed.
// Lane 4g + t of warp w holds d[4j + 2h + i] = row 16w + 8h + g, column 8j + 2t + i.
#define WGMMA(N, COUNT, TYPES, FLAG, OPERANDS) \
  "{.reg .pred p; setp.ne.b32 p, %" #FLAG ", 0; wgmma.mma_async.sync.aligned.m64n" #N TYPES " {" REGS_##COUNT "}, " \
  OPERANDS ";}"
#define DEFINE_WGMMA(N, COUNT, I0, I1, I2, I3, I4, I5, I6) \
  template <bool E4M3 = false, bool TRANSPOSE_B = false, bool TRANSPOSE_A = false> \
  DEVICE void wgmma(float (&d)[COUNT], uint64_t a, uint64_t b, bool accumulate) { \
    if constexpr (E4M3) \
      asm volatile(WGMMA(N, COUNT, "k32.f32.e4m3.e4m3", I2, "%" #I0 ", %" #I1 ", p, 1, 1") \
                   : ACCS_##COUNT : "l"(a), "l"(b), "r"(int(accumulate))); \
    else \
      asm volatile(WGMMA(N, COUNT, "k16.f32.bf16.bf16", I2, "%" #I0 ", %" #I1 ", p, 1, 1, %" #I3 ", %" #I4) \
                   : ACCS_##COUNT \
                   : "l"(a), "l"(b), "r"(int(accumulate)), "n"(int(TRANSPOSE_A)), "n"(int(TRANSPOSE_B))); \
  } \
  template <bool E4M3 = false, bool TRANSPOSE_B = false> \
  DEVICE void wgmma(float (&d)[COUNT], const uint32_t (&a)[4], uint64_t b, bool accumulate) { \
    if constexpr (E4M3) \
      asm volatile(WGMMA(N, COUNT, "k32.f32.e4m3.e4m3", I5, \
                         "{%" #I0 ", %" #I1 ", %" #I2 ", %" #I3 "}, %" #I4 ", p, 1, 1") \
                   : ACCS_##COUNT : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate))); \
    else \
      asm volatile(WGMMA(N, COUNT, "k16.f32.bf16.bf16", I5, \
                         "{%" #I0 ", %" #I1 ", %" #I2 ", %" #I3 "}, %" #I4 ", p, 1, 1, %" #I6) \
                   : ACCS_##COUNT \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate)), "n"(int(TRANSPOSE_B))); \
  }

DEFINE_WGMMA(8, 4, 4, 5, 6, 7, 8, 9, 10)
DEFINE_WGMMA(16, 8, 8, 9, 10, 11, 12, 13, 14)
DEFINE_WGMMA(32, 16, 16, 17, 18, 19, 20, 21, 22)
DEFINE_WGMMA(48, 24, 24, 25, 26, 27, 28, 29, 30)
DEFINE_WGMMA(64, 32, 32, 33, 34, 35, 36, 37, 38)
DEFINE_WGMMA(96, 48, 48, 49, 50, 51, 52, 53, 54)
DEFINE_WGMMA(128, 64, 64, 65, 66, 67, 68, 69, 70)
DEFINE_WGMMA(136, 68, 68, 69, 70, 71, 72, 73, 74)
DEFINE_WGMMA(160, 80, 80, 81, 82, 83, 84, 85, 86)
DEFINE_WGMMA(176, 88, 88, 89, 90, 91, 92, 93, 94)
DEFINE_WGMMA(192, 96, 96, 97, 98, 99, 100, 101, 102)
DEFINE_WGMMA(224, 112, 112, 113, 114, 115, 116, 117, 118)
DEFINE_WGMMA(256, 128, 128, 129, 130, 131, 132, 133, 134)

}  // namespace hopper
