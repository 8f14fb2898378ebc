// Chooses the tokens with the highest scores, a cluster of blocks for each row. A radix search finds the lowest score
// that is taken, and the tokens are then written in their own order, so that the result never varies. Ties go to the
// earlier token.
#include <cooperative_groups.h>

#include <cub/block/block_scan.cuh>

#include "hopper.cuh"

constexpr int THREADS = 1024, WARPS = THREADS / 32, BINS = 2 * THREADS, PAGE_TOKENS = 64, LOADS = 8;
using Scan = cub::BlockScan<int, THREADS, cub::BLOCK_SCAN_WARP_SCANS>;

// Calls visit(token, key, present) on a stretch of the row, 32 tokens at a time. Keys order as the scores do.
template <typename Visit> DEVICE void walk(const float* scores, int first, int last, Visit visit) {
  for (int base = first; base < last; base += 32 * LOADS) {
    const int token = base + threadIdx.x % 32;
    int bits[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) bits[i] = token + 32 * i < last ? __float_as_int(scores[token + 32 * i]) : 0;
#pragma unroll
    for (int i = 0; i < LOADS; ++i) visit(token + 32 * i, bits[i] ^ (bits[i] >> 31 | 1u << 31), token + 32 * i < last);
  }
}

__global__ void __launch_bounds__(THREADS) choose(const float* scores, const int* page_table, const int* lengths,
                                                  int* slots, int new_tokens, int table_width, int top_k) {
  __shared__ Scan::TempStorage scratch;
  __shared__ __align__(8) int all_counts[3][BINS];
  __shared__ int found_bin, found_above;
  __shared__ int2 of_warps[WARPS];
  const auto cluster = cooperative_groups::this_cluster();
  const int blocks = gridDim.x, block = blockIdx.x, thread = block * THREADS + threadIdx.x, threads = blocks * THREADS;
  const int row = blockIdx.y, request = row / new_tokens, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int length = min(lengths[request] - (new_tokens - 1 - row % new_tokens), table_width * PAGE_TOKENS);
  scores += int64_t(row) * table_width * PAGE_TOKENS, slots += int64_t(row) * top_k;
  page_table += int64_t(request) * table_width;
  auto slot_of = [&](int token) { return page_table[token / PAGE_TOKENS] * PAGE_TOKENS + token % PAGE_TOKENS; };
  if (length <= top_k) {
    for (int token = thread; token < top_k; token += threads) slots[token] = token < length ? slot_of(token) : -1;
    return;
  }

  const int stretch = (length + threads - 1) / threads * 32;
  const int first = thread / 32 * stretch, last = min(length, first + stretch);
  uint32_t least = 0, known = 0;  // the lowest key that is taken, and which of its bits are settled
  int ties = top_k;               // how many are still to take among the keys that share those bits
#pragma unroll 1
  for (int shift = 22; shift >= 0; shift -= 11) {
    int* counts = all_counts[shift / 11];
    counts[threadIdx.x] = counts[THREADS + threadIdx.x] = 0;
    __syncthreads();
    walk(scores, first, last, [&](int, uint32_t key, bool present) {
      if (present && (key & known) == least) atomicAdd(counts + (key >> shift) % BINS, 1);
    });
    cluster.sync();
    const int bin = BINS - 1 - 2 * threadIdx.x;
    int upper = 0, both = 0, above;
    for (int other = 0; other < blocks; ++other) {
      const int2 pair = *cluster.map_shared_rank(reinterpret_cast<int2*>(counts + bin - 1), other);
      upper += pair.y, both += pair.x + pair.y;
    }
    Scan(scratch).ExclusiveSum(both, above);
    if (above < ties && ties <= above + both) {
      const bool lower = ties > above + upper;
      found_bin = bin - lower, found_above = above + lower * upper;
    }
    __syncthreads();
    least |= uint32_t(found_bin) << shift, known = ~0u << shift, ties -= found_above;
  }

  int higher = 0, equal = 0;
  walk(scores, first, last, [&](int, uint32_t key, bool present) {
    higher += present && key > least, equal += present && key == least;
  });
  of_warps[warp] = {__reduce_add_sync(~0u, higher), __reduce_add_sync(~0u, equal)};
  cluster.sync();
  higher = equal = 0;
  for (int earlier = lane; earlier < thread / 32; earlier += WARPS) {
    const int2 theirs = *cluster.map_shared_rank(of_warps + lane, earlier / WARPS);
    higher += theirs.x, equal += theirs.y;
  }
  higher = __reduce_add_sync(~0u, higher), equal = __reduce_add_sync(~0u, equal);
  walk(scores, first, last, [&](int token, uint32_t key, bool present) {
    const uint32_t highers = __ballot_sync(~0u, present && key > least), before = (1u << lane) - 1;
    const uint32_t equals = __ballot_sync(~0u, present && key == least);
    const int earlier_ties = equal + __popc(equals & before);
    if (present && (key > least || (key == least && earlier_ties < ties)))
      slots[higher + __popc(highers & before) + min(earlier_ties, ties)] = token;
    higher += __popc(highers), equal += __popc(equals);
  });
  cluster.sync();
  // Apart from the walk, so that it does not wait for the page table at every step.
  for (int place = thread; place < top_k; place += threads) slots[place] = slot_of(slots[place]);
}

extern "C" const char* choose_tokens(const float* scores, const int* page_table, const int* lengths, int* slots,
                                     int64_t rows, int64_t new_tokens, int64_t table_width, int64_t top_k,
                                     int64_t sms, cudaStream_t stream) {
  // Rows are shared among blocks while SMs are idle and each thread keeps a full load.
  uint32_t blocks = 1;
  while (blocks < 8 && 2 * blocks * rows <= sms && blocks * THREADS * LOADS < table_width * PAGE_TOKENS) blocks *= 2;
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {blocks, 1, 1};
  const cudaLaunchConfig_t config{dim3(blocks, rows), dim3(THREADS), 0, stream, &cluster, 1};
  CUDA_TRY(cudaLaunchKernelEx(&config, choose, scores, page_table, lengths, slots, new_tokens, table_width, top_k));
  return nullptr;
}
