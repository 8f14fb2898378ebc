// MLA decode for Hopper. A block owns one SM and one tile of 64 query rows, and runs its list of instructions.
//
// Its three warpgroups hand tiles along a ring of three stages in shared memory: a partial's queries, then its pages.
// The scorer keeps the queries in registers, which is what leaves room for a third stage. It takes the softmax of a
// page's scores and writes the weights over the page's RoPE columns, which nobody needs again. Two accumulators add
// weights x values, 256 columns each, write the results out and run the reductions. One of their threads refills each
// stage as it frees, and so runs ahead into the next instruction.
#include "reduction.cuh"

// A tile is 64 rows of BF16, in swizzled chunks of 64 columns.
constexpr int STAGES = 3, CHUNKS = KEY_SIZE / 64, ROPE_CHUNK = CHUNKS - 1;
constexpr uint32_t CHUNK_BYTES = 64 * 128, TILE_BYTES = CHUNKS * CHUNK_BYTES;
constexpr int WARPGROUP = 128, THREADS = 3 * WARPGROUP, LOADER_THREAD = WARPGROUP;
constexpr int SCORER_SYNC = 1, ACCUMULATOR_SYNC = 2;
// About ten seconds. A block that the GPU cannot start beside the others then fails the launch instead of hanging it.
constexpr uint32_t MAX_POLLS = 1 << 25;

struct Shared {
  uint8_t tiles[STAGES][TILE_BYTES];
  uint8_t query_rope[CHUNK_BYTES], query_start[CHUNK_BYTES / 4];  // 80 columns that the scorer has no registers for
  float2 rescale[STAGES][TILE_ROWS / 2];                          // for a thread's two rows
  uint64_t loaded[STAGES], scored[STAGES], freed[STAGES];
  uint32_t launch;
};

static_assert(sizeof(Shared) <= 227 * 1024);
extern __shared__ __align__(1024) Shared shared[];

#include "ring.cuh"

DEVICE uint64_t now_ns() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

struct Loader {
  const Problem& p;
  const CUtensorMap *queries, *cache;
  int tile, cursor, page;
  int2 load;

  // The page table is read a tile ahead, so that a refill never waits for it.
  DEVICE void look_up() {
    load = __ldg(p.loads + cursor++);
    if (load.y >= 0) page = __ldg(p.page_table + (load.x * p.table_width + load.y));
  }

  DEVICE void fill(const Ring& ring) {
    if (load.x < 0) return;
    mbarrier_expect(ring.loaded(), TILE_BYTES);
    if (load.y < 0) tma_load(ring.chunk(0), queries, ring.loaded(), 0, tile * TILE_ROWS, 0, load.x);
    else load_page(ring);
    look_up();
  }

  // A page is read once, so it should leave L2 before the partial results and the instructions do.
  DEVICE void load_page(const Ring& ring) const {
    constexpr uint64_t EVICT_FIRST = 0x12F0000000000000;
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%3, %3, %3, %4}], [%2], %5;"
                 ::"r"(ring.chunk(0)), "l"(cache), "r"(ring.loaded()), "r"(0), "r"(page), "l"(EVICT_FIRST) : "memory");
  }

  // Each accumulator warp calls this when it is done with a stage.
  DEVICE void release(Ring& ring) {
    mbarrier_arrive(ring.freed(), threadIdx.x % 32 == 0);
    if (threadIdx.x == LOADER_THREAD) {
      mbarrier_wait(ring.freed(), ring.parity);
      fill(ring);
    }
    __syncwarp();
    ring.advance();
  }
};

// What lies past a request's end may be NaN, which a weight of zero would not cancel.
DEVICE void clear_values(uint32_t stage, int from_token, int thread) {
#pragma unroll 1
  for (int offset = from_token * 128 + thread * 16; offset < CHUNK_BYTES; offset += WARPGROUP * 16)
#pragma unroll
    for (int chunk = 0; chunk < ROPE_CHUNK; ++chunk)
      *reinterpret_cast<uint4*>(shared->tiles[stage] + chunk * CHUNK_BYTES + offset) = {};
}

// A thread holds rows `row` and `row + 8`: score[4 * j + 2 * half + i] is token 8 * j + 2 * (lane % 4) + i.
DEVICE void score_partial(const Problem& p, const Instruction& in, Ring& ring, int tile, int thread) {
  const int lane = thread & 31, row = (thread >> 5) * 16 + (lane >> 2);
  const int fragment_row = (thread >> 5) * 16 + (lane & 15);
  const uint32_t fragment = swizzled(fragment_row, lane >> 4);  // ^ 32 * step: each 16 columns of a chunk
  const uint32_t query_rope = shared_address(shared->query_rope), query_start = shared_address(shared->query_start);
  uint32_t query[ROPE_CHUNK][4][4];
  mbarrier_wait(ring.loaded(), ring.parity);
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    uint32_t rope[4];
    load_matrices(rope, ring.chunk(ROPE_CHUNK) + (fragment ^ 32 * step));
    store_matrices(query_rope + (fragment ^ 32 * step), rope);
#pragma unroll
    for (int chunk = 0; chunk < ROPE_CHUNK; ++chunk)
      load_matrices(query[chunk][step], ring.chunk(chunk) + (fragment ^ 32 * step));
  }
  // Too narrow to swizzle: blocks of 8 x 8, 128 bytes apart along a row and 256 down the rows.
  store_matrices(query_start + (fragment_row >> 3) * 256 + (lane >> 4) * 128 + (lane & 7) * 16, query[0][0]);
  fence_async_proxy();
  named_sync(SCORER_SYNC, WARPGROUP);
  mbarrier_arrive(ring.scored());
  ring.advance();

  float top[2] = {LOWEST, LOWEST}, total[2] = {};
  int tokens = in.length - in.first * PAGE_TOKENS;  // from this page to the request's end
#pragma unroll 1
  for (int left = in.last - in.first; left; --left, tokens -= PAGE_TOKENS) {
    float score[32];
    mbarrier_wait(ring.loaded(), ring.parity);
    const uint64_t keys = descriptor(ring.chunk(0));
    wgmma_fence();
    wgmma(score, descriptor(query_start, 128, 256, false), keys, false);
#pragma unroll
    for (int step = 0; step < 4; ++step)
      wgmma(score, descriptor(query_rope) + 2 * step, keys + (ROPE_CHUNK * CHUNK_BYTES >> 4) + 2 * step, true);
#pragma unroll
    for (int chunk = 0; chunk < ROPE_CHUNK; ++chunk)
#pragma unroll
      for (int step = chunk == 0; step < 4; ++step)
        wgmma(score, query[chunk][step], keys + (chunk * CHUNK_BYTES >> 4) + 2 * step, true);
    wgmma_commit();
    wgmma_wait<0>();
    pin(score);
    named_sync(SCORER_SYNC, WARPGROUP);  // no warp still reads the keys, so they may be overwritten

    if (tokens < PAGE_TOKENS + p.new_tokens - 1) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int later_tokens = p.new_tokens - 1 - (tile * TILE_ROWS + row + 8 * half) / p.heads;
        const int visible = tokens - later_tokens - 2 * (lane & 3);
#pragma unroll
        for (int i = 0; i < 16; ++i)
          if (8 * (i / 2) + i % 2 >= visible) score[4 * (i / 2) + 2 * half + i % 2] = -INFINITY;
      }
      clear_values(ring.stage, tokens, thread);
    }

    float rescale[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float best = fmaxf(score[2 * half], score[2 * half + 1]);
#pragma unroll
      for (int j = 1; j < 8; ++j) best = fmaxf(best, fmaxf(score[4 * j + 2 * half], score[4 * j + 2 * half + 1]));
      best = across_row(best, [](float a, float b) { return fmaxf(a, b); }) * p.scale_log2;
      best = best > top[half] + HEADROOM ? best : top[half];
      rescale[half] = fast_exp2(top[half] - best);
      top[half] = best;
      total[half] *= rescale[half];
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      score[i] = fast_exp2(fmaf(score[i], p.scale_log2, -top[i / 2 % 2]));
      total[i / 2 % 2] += score[i];
    }

    // The last page divides everything by the softmax's sum, so the accumulators end with the result itself.
    if (left == 1)
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float sum = across_row(total[half], [](float a, float b) { return a + b; });
        const float by = sum > 0 ? __fdividef(1, sum) : 0;
        rescale[half] *= by;
#pragma unroll
        for (int i = 0; i < 16; ++i) score[4 * (i / 2) + 2 * half + i % 2] *= by;
        if (in.target >= 0 && lane % 4 == 0 && row + 8 * half < p.rows_in(tile))
          p.log_sums_of(tile, row + 8 * half)[in.target] = top[half] + __log2f(sum);
      }

    if (lane % 4 == 0) shared->rescale[ring.stage][thread >> 2] = {rescale[0], rescale[1]};
#pragma unroll
    for (int step = 0; step < 4; ++step) store_matrices(ring.chunk(ROPE_CHUNK) + (fragment ^ 32 * step), {
        pack_bf16(score[8 * step], score[8 * step + 1]), pack_bf16(score[8 * step + 2], score[8 * step + 3]),
        pack_bf16(score[8 * step + 4], score[8 * step + 5]), pack_bf16(score[8 * step + 6], score[8 * step + 7])});
    fence_async_proxy();
    mbarrier_arrive(ring.scored());
    ring.advance();
  }
}

// Leaves lane i of each four with everyone's x[i], so that it can store 16 bytes in a row.
DEVICE uint4 transpose(uint32_t (&x)[4], int lane) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2)
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      const bool upper = lane & bit;
      const uint32_t taken = __shfl_xor_sync(~0u, upper ? x[low] : x[low + bit], bit);
      x[low] = upper ? taken : x[low];
      x[low + bit] = upper ? x[low + bit] : taken;
    }
  return {x[0], x[1], x[2], x[3]};
}

DEVICE void accumulate_partial(const Problem& p, const Instruction& in, Ring& ring, Loader& loader, int tile,
                               int side) {
  const int thread = threadIdx.x % WARPGROUP, lane = thread & 31;
  int left = in.last - in.first;
  mbarrier_wait(ring.scored(), ring.parity);  // the queries, which only the scorer reads
  loader.release(ring);

  float sum[128] = {};
#pragma unroll 1
  do {
    mbarrier_wait(ring.scored(), ring.parity);
    const float2 rescale = shared->rescale[ring.stage][thread >> 2];
    if (__any_sync(~0u, rescale.x != 1 || rescale.y != 1))
#pragma unroll
      for (int i = 0; i < 128; ++i) sum[i] *= i & 2 ? rescale.y : rescale.x;
    const uint64_t weights = descriptor(ring.chunk(ROPE_CHUNK));
    const uint64_t values = descriptor(ring.chunk(4 * side), CHUNK_BYTES);
    pin(sum);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; ++step) wgmma<false, true>(sum, weights + 2 * step, values + 128 * step, true);
    wgmma_commit();
    wgmma_wait<0>();
    pin(sum);
    loader.release(ring);
  } while (--left);

  if ((thread >> 5) * 16 >= p.rows_in(tile)) return;
  const int row = (thread >> 5) * 16 + (lane >> 2);
  uint4* to = p.result_of(in, tile) + (row * ROW_VECTORS + side * ROW_VECTORS / 2 + lane % 4);
#pragma unroll
  for (int block = 0; block < 8; ++block)
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j)
        pairs[j] = pack_bf16(sum[16 * block + 4 * j + 2 * half], sum[16 * block + 4 * j + 2 * half + 1]);
      const uint4 vector = transpose(pairs, lane);
      if (row + 8 * half < p.rows_in(tile)) to[8 * half * ROW_VECTORS + 4 * block] = vector;
    }
}

DEVICE void await_inputs(const Problem& p, const Instruction& in, int tile, int thread) {
  for (int input = thread; input < in.sources; input += REDUCERS) {
    const uint32_t* flag = p.flags + (tile * p.slots + in.source + input);
    for (uint32_t polls = 0, launch;; ++polls) {
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(launch) : "l"(flag) : "memory");
      if (launch == shared->launch) break;
      if (polls == MAX_POLLS) __trap();
    }
  }
  named_sync(ACCUMULATOR_SYNC, REDUCERS);
}

template <bool FUSED>
DEVICE void run_accumulator(const Problem& p, Loader loader, int counter, int tile, int side) {
  const int thread = threadIdx.x;
  if (p.times_ns && thread == 0) p.times_ns[counter * p.tiles + tile] = now_ns();
  if (thread == LOADER_THREAD) {
    loader.look_up();
    for (Ring ring; !ring.parity; ring.advance()) loader.fill(ring);
  }
  __syncwarp();
  if (FUSED) {
    if (thread == 0) shared->launch = ++p.launches[blockIdx.x];
    named_sync(ACCUMULATOR_SYNC, REDUCERS);
  }
  for (Ring ring; p.programs[counter].op != HALT;) {
    const Instruction& in = p.programs[counter++];
    if (!FUSED || in.op == PARTIAL) {
      accumulate_partial(p, in, ring, loader, tile, side);
    } else {
      await_inputs(p, in, tile, thread);
      reduce(p, in, tile, thread);
    }
    if (FUSED && in.target >= 0) {
      uint32_t* flag = p.flags + (tile * p.slots + in.target);
      named_sync(ACCUMULATOR_SYNC, REDUCERS);
      if (thread == 0) asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(flag), "r"(shared->launch) : "memory");
    }
    if (p.times_ns && thread == 0) p.times_ns[counter * p.tiles + tile] = now_ns();
  }
}

template <bool FUSED>
DEVICE void run_block(const Problem& p, const CUtensorMap* queries, const CUtensorMap* cache) {
  // The tiles of a request run side by side on the same pages, so that all but one find them in L2.
  const int tile = blockIdx.x % p.tiles, worker = blockIdx.x / p.tiles, counter = worker * p.depth;
  const int role = uniform(threadIdx.x / WARPGROUP);
  if (threadIdx.x == LOADER_THREAD) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(p.loads + worker * p.load_depth));
    asm volatile("prefetch.global.L1 [%0];" ::"l"(p.programs + counter));
    asm volatile("prefetch.tensormap [%0]; prefetch.tensormap [%1];" ::"l"(queries), "l"(cache));
    for (Ring ring; !ring.parity; ring.advance()) {
      mbarrier_init(ring.loaded(), 1);
      mbarrier_init(ring.scored(), WARPGROUP);
      mbarrier_init(ring.freed(), 2 * WARPGROUP / 32);
    }
    fence_async_proxy();
  }
  __syncthreads();
  if (role < 2) {
    shed_registers<160>();
    run_accumulator<FUSED>(p, {p, queries, cache, tile, worker * p.load_depth}, counter, tile, role);
  } else {
    grow_registers<184>();
    Ring ring;
    for (int next = counter; p.programs[next].op != HALT; ++next)
      if (p.programs[next].op == PARTIAL) score_partial(p, p.programs[next], ring, tile, threadIdx.x % WARPGROUP);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) mla_megakernel(
    const __grid_constant__ Problem p, const __grid_constant__ CUtensorMap queries,
    const __grid_constant__ CUtensorMap cache) {
  run_block<true>(p, &queries, &cache);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) mla_split(
    const __grid_constant__ Problem p, const __grid_constant__ CUtensorMap queries,
    const __grid_constant__ CUtensorMap cache) {
  asm volatile("griddepcontrol.launch_dependents;");  // the combine kernel may take each SM as it frees
  run_block<false>(p, &queries, &cache);
}

// Describes [planes, rows, KEY_SIZE] so that one copy brings a whole tile, chunk by chunk.
static const char* describe(CUtensorMap* map, const void* data, uint64_t rows, uint64_t planes) {
  const uint64_t sizes[] = {64, rows, CHUNKS, planes}, stride_bytes[] = {2 * KEY_SIZE, 128, 2 * KEY_SIZE * rows};
  const uint32_t box[] = {64, TILE_ROWS, CHUNKS, 1};
  return tensor_map(map, data, 2, 4, sizes, stride_bytes, box);
}

// With flags it runs the megakernel; without, the split kernel and then the combine kernel.
extern "C" const char* mla_decode(const void* q, const void* kv, const int* page_table, uint4* out,
                                  const Instruction* programs, const int2* loads, const Instruction* combines,
                                  uint4* partials, float* log_sums, uint32_t* flags, uint32_t* launches,
                                  uint64_t* times_ns, const Sizes* n, float scale_log2, cudaStream_t stream) {
  const int rows = n->new_tokens * n->heads, tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;
  const Problem p{page_table, out, programs, loads, combines, partials, log_sums, flags, launches, times_ns,
                  int(n->new_tokens), int(n->heads), rows, min(rows, TILE_ROWS), tiles, int(n->slots),
                  int(n->table_width), int(n->depth), int(n->load_depth), scale_log2};
  const auto kernel = flags ? mla_megakernel : mla_split;
  CUDA_TRY(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)));
  CUtensorMap queries, cache;
  if (const char* error = describe(&queries, q, rows, n->batch)) return error;
  if (const char* error = describe(&cache, kv, PAGE_TOKENS, n->pages)) return error;
  kernel<<<n->workers * tiles, THREADS, sizeof(Shared), stream>>>(p, queries, cache);
  CUDA_TRY(cudaGetLastError());
  return launch_combine(p, n->combines, stream);
}
