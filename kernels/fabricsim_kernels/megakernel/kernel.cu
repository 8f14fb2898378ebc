// The decode megakernel: one block on each SM runs a program of instructions.
// Built for OCTETS of tokens (1 or 2) and for a CAPACITY of instructions.
// The FULL build adds MLA, experts and block scales, which dense models then do not pay for.
#include <string.h>

#include "attend.cuh"
#include "latent.cuh"
#include "merge.cuh"
#include "norm.cuh"
#include "project.cuh"
#include "route.cuh"

DEVICE void run_loader(Shared& shared, const Program& program) {
  Loader loader{shared};
#pragma unroll 1
  for (int index = 0; index < program.count; ++index) {
    const Instruction& op = program.instructions[index];
    if (blockIdx.x >= op.workers) continue;
    if (op.kind == PROJECT) load_weights(loader, program, op);
    else if (op.kind == ATTEND) load_cache(loader, op, program.attention);
    else if (FULL && op.kind == ATTEND_LATENTS) load_latents(loader, op, program.attention);
    else if (op.kind == NORM && blockIdx.x == 0 && loader.row == 0) prefetch_to_l2(op.norm.gain, 2 * op.columns);
  }
}

// An SM takes a ticket once it is through its last wait. The last one knows that nobody reads the counter any more.
DEVICE void clear_counter(const Program& program) {
  const Instruction& last = program.instructions[program.count - 1];
  if (last.after == 0 || blockIdx.x >= last.workers) return;
  named_sync(LAST_WAIT_BARRIER, 64);
  if (threadIdx.x % 32 == 0 && atomicInc(program.counters + 32, last.workers - 1) == last.workers - 1)
    *program.counters = 0;
}

DEVICE void run_worker(Shared& shared, const Program& program) {
  Worker worker{shared, program};
#pragma unroll 1
  for (; worker.index < program.count; ++worker.index) {
    const Instruction& op = program.instructions[worker.index];
    if (blockIdx.x >= op.workers) continue;
    worker.record(0);
    if (op.kind == NORM) {
      if (op.columns <= 4 * 8 * THREADS) norm<4>(worker, op);
      else norm<8>(worker, op);
    } else if (op.kind == PROJECT) {
      if (FULL) project(worker, op, op.has(FP8));
      else if (op.has(FP8)) project(worker, op, true);
      else project(worker, op, false);
    } else if (op.kind == MERGE) {
      merge(worker, op);
    } else if (FULL && op.kind == ROUTE) {
      route(worker, op);
    } else if (FULL && op.kind == ATTEND_LATENTS) {
      if (op.has(FP8)) attend_latents<true>(worker, op);
      else attend_latents<false>(worker, op);
    } else if (program.attention.head_size == 128) {
      if (op.has(FP8)) attend<128, true>(worker, op);
      else attend<128, false>(worker, op);
    } else {
      if (op.has(FP8)) attend<64, true>(worker, op);
      else attend<64, false>(worker, op);
    }
    worker.finish_instruction();
  }
}

// The workers take the rest, and need them most for two octets.
constexpr int LOADER_REGISTERS = FULL && OCTETS == 1 ? 72 : 56;

__global__ void __launch_bounds__(THREADS + 128, 1) decode_megakernel(const __grid_constant__ Program program) {
  extern __shared__ __align__(128) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == THREADS) {
    for (uint64_t& barrier : shared.full) mbarrier_init(shared_address(&barrier), 1);
    for (uint64_t& barrier : shared.empty) mbarrier_init(shared_address(&barrier), WARPS);
    fence_async_proxy();
  }
  __syncthreads();
  if (uniform(threadIdx.x / 32) >= WARPS) {
    shed_registers<LOADER_REGISTERS>();
    if (threadIdx.x < THREADS + 32) run_loader(shared, program);
    if (threadIdx.x >= THREADS + 96) clear_counter(program);
  } else {
    grow_registers<252 - LOADER_REGISTERS / 2>();
    run_worker(shared, program);
  }
}

// `words` is a Program, cut off after its last instruction. The first argument only names the GPU.
extern "C" const char* run_program(const void*, const int64_t* words, int64_t word_count, cudaStream_t stream) {
  Program program = {};
  if (8 * word_count > sizeof(Program)) return "the program has too many instructions";
  memcpy(&program, words, 8 * word_count);
  CUDA_TRY(cudaFuncSetAttribute(decode_megakernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)));
  decode_megakernel<<<program.sms, THREADS + 128, sizeof(Shared), stream>>>(program);
  CUDA_TRY(cudaGetLastError());
  return nullptr;
}
