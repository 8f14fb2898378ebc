// Stands in for a collective's kernel: each block holds one SM and copies memory at a set rate until it is stopped.
#include "hopper.cuh"

constexpr int THREADS = 1024, COPIERS = THREADS / 32 - 1;  // warps; the first only watches for the stop
constexpr int LOADS = 8, PIECE_VECTORS = 32 * LOADS, PIECE_BYTES = 16 * PIECE_VECTORS;
constexpr int SHARED_BYTES = 226 * 1024;     // so that nothing else fits on the SM
constexpr uint64_t LIMIT_NS = 100000000;     // a lost stop must not hang the GPU

struct Record {
  unsigned long long started, stop, bytes, elapsed_ns, cycles;
};

DEVICE uint64_t now_ns() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__global__ void __launch_bounds__(THREADS, 1)
    copy(const uint4* from, uint4* to, Record* record, int pieces, float bytes_per_ns) {
  __shared__ volatile int stopped;
  if (threadIdx.x == 0) stopped = 0;
  __syncthreads();
  const uint64_t start_ns = now_ns(), start_cycles = clock64();
  if (threadIdx.x == 0) {
    atomicAdd(&record->started, 1);
    while (!static_cast<volatile Record*>(record)->stop && now_ns() - start_ns < LIMIT_NS) __nanosleep(1000);
    stopped = 1;
    if (blockIdx.x == 0) record->elapsed_ns = now_ns() - start_ns, record->cycles = clock64() - start_cycles;
  }
  if (threadIdx.x < 32 || bytes_per_ns == 0) return;
  const int first = (threadIdx.x / 32 - 1) * gridDim.x + blockIdx.x, step = COPIERS * gridDim.x;
  int done = 0;
  while (!__any_sync(~0u, stopped)) {
    const int piece = first + done * step;
    if (__any_sync(~0u, float(piece) * PIECE_BYTES > bytes_per_ns * float(now_ns() - start_ns))) {
      __nanosleep(200);
      continue;
    }
    const size_t at = size_t(piece % pieces) * PIECE_VECTORS + threadIdx.x % 32;
    uint4 values[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) values[i] = __ldcg(from + at + 32 * i);
#pragma unroll
    for (int i = 0; i < LOADS; ++i) to[at + 32 * i] = values[i];
    ++done;
  }
  if (threadIdx.x % 32 == 0) atomicAdd(&record->bytes, 1ull * done * PIECE_BYTES);
}

__global__ void await(volatile Record* record, int blocks) {
  for (const uint64_t start_ns = now_ns(); record->started < blocks && now_ns() - start_ns < LIMIT_NS;) {}
}

__global__ void halt(volatile Record* record) { record->stop = 1; }

// Loading a kernel can wait for those that run, so all three are loaded before the first starts.
extern "C" const char* start_copying(const uint4* from, uint4* to, Record* record, int64_t bytes, int64_t blocks,
                                     int64_t paired, float bytes_per_ns, cudaStream_t stream) {
  cudaFuncAttributes unused;
  CUDA_TRY(cudaFuncGetAttributes(&unused, await));
  CUDA_TRY(cudaFuncGetAttributes(&unused, halt));
  CUDA_TRY(cudaFuncSetAttribute(copy, cudaFuncAttributeMaxDynamicSharedMemorySize, SHARED_BYTES));
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {2, 1, 1};
  const cudaLaunchConfig_t config{dim3(blocks), dim3(THREADS), SHARED_BYTES, stream, &cluster, unsigned(paired)};
  CUDA_TRY(cudaLaunchKernelEx(&config, copy, from, to, record, bytes / PIECE_BYTES, bytes_per_ns));
  return nullptr;
}

extern "C" const char* await_copying(Record* record, int64_t blocks, cudaStream_t stream) {
  await<<<1, 1, 0, stream>>>(record, blocks);
  CUDA_TRY(cudaGetLastError());
  return nullptr;
}

extern "C" const char* stop_copying(Record* record, cudaStream_t stream) {
  halt<<<1, 1, 0, stream>>>(record);
  CUDA_TRY(cudaGetLastError());
  return nullptr;
}
