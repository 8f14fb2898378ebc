// Merges partial results, each weighted by its share of the softmax's sum.
#pragma once

#include "problem.cuh"

constexpr int REDUCERS = 256;  // threads
constexpr int LOADS = 16;      // in flight for each thread: a reduction waits on latency, not on bandwidth

// A warp is cut into 2^spread groups of lanes. Each lane merges INPUTS inputs, and shuffles then join the groups.
template <int INPUTS>
DEVICE void merge(const Problem& p, const Instruction& in, int tile, int thread, int spread) {
  constexpr int VECTORS = LOADS / INPUTS;
  const int lanes = 32 >> spread, group = (thread & 31) >> (5 - spread), stride = REDUCERS >> spread;
  const int last = min(in.last, p.rows_in(tile) * ROW_VECTORS), slot_vectors = p.tile_rows * ROW_VECTORS;
  const uint4* inputs = p.slot_at(tile, in.source);
  for (int base = in.first + (thread >> 5) * lanes; base < last; base += VECTORS * stride) {
    uint4 value[VECTORS][INPUTS];
    float log_sum[VECTORS][INPUTS];
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      const int vector = base + (thread & (lanes - 1)) + v * stride;
      const float* log_sums = p.log_sums_of(tile, vector / ROW_VECTORS) + in.source;
#pragma unroll
      for (int i = 0; i < INPUTS; ++i) {
        const int input = (i << spread) + group;
        const bool live = vector < last && input < in.sources;
        log_sum[v][i] = live ? __ldcg(log_sums + input) : -INFINITY;
        value[v][i] = live ? __ldcg(inputs + (input * slot_vectors + vector)) : uint4{};
      }
    }
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      float top = LOWEST, total = 0, sum[8] = {};
#pragma unroll
      for (int i = 0; i < INPUTS; ++i) top = fmaxf(top, log_sum[v][i]);
#pragma unroll 1
      for (int step = lanes; step < 32; step *= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, step));
#pragma unroll
      for (int i = 0; i < INPUTS; ++i) {
        const float weight = fast_exp2(log_sum[v][i] - top);
        const uint32_t pairs[4] = {value[v][i].x, value[v][i].y, value[v][i].z, value[v][i].w};
        total += weight;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          sum[2 * j] += weight * __uint_as_float(pairs[j] << 16);
          sum[2 * j + 1] += weight * __uint_as_float(pairs[j] & 0xffff0000);
        }
      }
#pragma unroll 1
      for (int step = lanes; step < 32; step *= 2) {
        total += __shfl_xor_sync(~0u, total, step);
#pragma unroll
        for (int j = 0; j < 8; ++j) sum[j] += __shfl_xor_sync(~0u, sum[j], step);
      }
      const int vector = base + (thread & (lanes - 1)) + v * stride;
      if (group || vector >= last) continue;
      const float by = total > 0 ? __fdividef(1, total) : 0;
      p.result_of(in, tile)[vector] = {pack_bf16(sum[0] * by, sum[1] * by), pack_bf16(sum[2] * by, sum[3] * by),
                                       pack_bf16(sum[4] * by, sum[5] * by), pack_bf16(sum[6] * by, sum[7] * by)};
      if (in.target >= 0 && vector % ROW_VECTORS == 0)
        p.log_sums_of(tile, vector / ROW_VECTORS)[in.target] = top + __log2f(total);
    }
  }
}

// At most 32 * LOADS inputs, which is more than a GPU has SMs.
DEVICE void reduce(const Problem& p, const Instruction in, int tile, int thread) {
  if (in.sources <= 4) return merge<4>(p, in, tile, thread, 0);
  int spread = 0;
  while (LOADS << spread < in.sources) ++spread;
  merge<LOADS>(p, in, tile, thread, spread);
}

extern "C" __global__ void __launch_bounds__(REDUCERS, 2) mla_combine(const __grid_constant__ Problem p) {
  const Instruction in = p.combines[blockIdx.x];
  asm volatile("griddepcontrol.wait;" ::: "memory");
  reduce(p, in, blockIdx.y, threadIdx.x);
}

// It starts early, and waits on each SM for the kernel before it.
inline const char* launch_combine(const Problem& p, int combines, cudaStream_t stream) {
  if (!combines) return nullptr;
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(combines, p.tiles), dim3(REDUCERS), 0, stream, &early, 1};
  CUDA_TRY(cudaLaunchKernelEx(&config, mla_combine, p));
  return nullptr;
}
