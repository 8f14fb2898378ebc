// MLA decode from an FP8 (e4m3) cache, for Hopper. A block owns one SM and one tile of query rows, and runs its list of
// partials; the combine kernel merges them.
//
// The scorer warpgroup rounds the queries to FP8, a scale for each row, and keeps them in registers. It takes the
// softmax of a page's scores, writes the weights in FP16 over the page's RoPE columns, and refills the ring of pages.
// The tensor cores cannot transpose FP8, and they add FP8 products with only about 14 bits. So the two accumulator
// warpgroups compute the transposed result, values x weights, and widen the values to FP16 in their registers.
//
// Built with ROWS (16, 32 or 64 of a tile) and SPARSE defined. With SPARSE, the table names tokens in place of pages.
#include "reduction.cuh"

// A stage is 64 tokens, in swizzled chunks of 128 columns. Half of the last chunk is RoPE columns, and half is unused.
constexpr int STAGES = 5, AHEAD = 3, CHUNKS = 5, ROPE_CHUNK = CHUNKS - 1, STEPS = KEY_SIZE / 32;
constexpr uint32_t CHUNK_BYTES = PAGE_TOKENS * 128, STAGE_BYTES = CHUNKS * CHUNK_BYTES;
constexpr int WARPGROUP = 128, THREADS = 3 * WARPGROUP, SCORER_SYNC = 1;

struct Shared {
  uint8_t tiles[STAGES][STAGE_BYTES];
  float rescale[STAGES][ROWS], finish[STAGES][ROWS];  // factors of each row's sum: before a page, and at the end
  uint64_t loaded[STAGES], scored[STAGES], freed[STAGES];
};

extern __shared__ __align__(1024) Shared shared[];

struct Inputs {
  CUtensorMap pages;
  const uint8_t* cache;
  const uint16_t* q;
  float cache_scale;
};

#include "ring.cuh"

// Runs AHEAD pages before the scorer, on into the next partial. It reads the table a page early, so never waits for it.
struct Loader {
  const Instruction* next;
  const int* entry;
  int pages_left = 0, tokens_left, sources[2];
  Ring ring;

  // Neighbouring fours of lanes take tokens four apart, which the swizzle puts in different banks.
  DEVICE static int own_token() {
    const int four = threadIdx.x % WARPGROUP / 4;
    return four / 8 * 8 + four % 2 * 4 + four % 8 / 2;
  }

  DEVICE void look_up(const Problem& p, const Inputs& inputs) {
    if (pages_left == 0) {
      const Instruction in = *next++;
      pages_left = in.op == HALT ? -1 : in.last - in.first;
      tokens_left = in.length - in.first * PAGE_TOKENS;
      entry = p.page_table + (int64_t(in.request) * p.table_width + in.first * (SPARSE ? PAGE_TOKENS : 1));
      const int tile = blockIdx.x % p.tiles;
      if (pages_left > 0 && threadIdx.x == THREADS - 32)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                     ::"l"(inputs.q + (int64_t(in.request) * p.rows + tile * TILE_ROWS) * KEY_SIZE),
                       "r"(p.rows_in(tile) * KEY_SIZE * 2) : "memory");
    }
    if (pages_left < 0) return;
    if (SPARSE) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int token = own_token() + 32 * half;
        sources[half] = token < tokens_left ? __ldg(entry + token) : -1;
      }
      entry += PAGE_TOKENS, tokens_left -= PAGE_TOKENS;
    } else {
      sources[0] = __ldg(entry++);
    }
  }

  // Four lanes copy each token. One that does not exist becomes zeros.
  DEVICE void gather(const Inputs& inputs) const {
    const int lane = threadIdx.x % 4, token = own_token();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint8_t* from = inputs.cache + (int64_t(max(sources[half], 0)) * KEY_SIZE + 16 * lane);
      const uint32_t to = ring.chunk(0) + swizzled(token + 32 * half, lane), bytes = sources[half] < 0 ? 0 : 16;
#pragma unroll
      for (int step = 0; step < KEY_SIZE / 64; ++step)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     ::"r"((to ^ step % 2 * 64) + step / 2 * CHUNK_BYTES), "l"(from + 64 * step), "r"(bytes)
                     : "memory");
    }
    mbarrier_arrive_after_copies(ring.loaded());
  }

  // A page is read once, so it should leave L2 before the partial results and the instructions do.
  DEVICE void load_page(const Inputs& inputs) const {
    constexpr uint64_t EVICT_FIRST = 0x12F0000000000000;
    mbarrier_expect(ring.loaded(), STAGE_BYTES);
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk)
      asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                   " [%0], [%1, {%3, %4}], [%2], %5;"
                   ::"r"(ring.chunk(chunk)), "l"(&inputs.pages), "r"(ring.loaded()), "r"(128 * chunk),
                     "r"(sources[0] * PAGE_TOKENS), "l"(EVICT_FIRST) : "memory");
  }

  DEVICE void fill(const Problem& p, const Inputs& inputs) {
    if (pages_left < 0) return;
    mbarrier_wait(ring.freed(), ring.parity ^ 1);
    if (SPARSE) gather(inputs);
    else if (threadIdx.x == THREADS - 32) load_page(inputs);
    __syncwarp();
    ring.advance();
    --pages_left;
    look_up(p, inputs);
  }
};

DEVICE uint32_t pack_f16(float low, float high) {
  uint32_t packed;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(packed) : "f"(low), "f"(high));
  return packed;
}

// Rounds this thread's share of one row to FP8, as the left operand of each step, and returns the row's scale.
DEVICE float load_query(uint32_t (&query)[STEPS][4], int half, const uint16_t* row) {
  uint2 wide[2 * STEPS];
  uint32_t peaks = 0;
#pragma unroll
  for (int i = 0; i < 2 * STEPS; ++i) {
    wide[i] = __ldg(reinterpret_cast<const uint2*>(row) + threadIdx.x % 4 + 4 * i);
    asm("max.xorsign.abs.bf16x2 %0, %0, %1; max.xorsign.abs.bf16x2 %0, %0, %2;"
        : "+&r"(peaks) : "r"(wide[i].x), "r"(wide[i].y));
  }
  float peak = fmaxf(fabsf(__uint_as_float(peaks << 16)), fabsf(__uint_as_float(peaks & 0xffff0000)));
  peak = fmaxf(across_row(peak, [](float a, float b) { return fmaxf(a, b); }), 1e-12f);
  // A power of two, which brings the peak between 128 and 256 without any rounding of its own.
  const uint32_t exponent = __float_as_uint(peak) & 0x7f800000;
  const float by = __uint_as_float(((2 * 127 + 7u) << 23) - exponent);
  auto narrow = [&](uint32_t pair) {
    uint16_t bytes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;"
        : "=h"(bytes) : "f"(__uint_as_float(pair << 16) * by), "f"(__uint_as_float(pair & 0xffff0000) * by));
    return uint32_t(bytes);
  };
#pragma unroll
  for (int i = 0; i < 2 * STEPS; ++i) query[i / 2][i % 2 * 2 + half] = narrow(wide[i].x) | narrow(wide[i].y) << 16;
  return __uint_as_float(exponent) / 128;
}

// What lies past a request's end may be NaN, which a weight of zero would not cancel.
DEVICE void clear_values(uint32_t stage, int from_token, int thread) {
#pragma unroll 1
  for (int offset = from_token * 128 + thread * 16; offset < CHUNK_BYTES; offset += WARPGROUP * 16)
#pragma unroll
    for (int chunk = 0; chunk < ROPE_CHUNK; ++chunk)
      *reinterpret_cast<uint4*>(shared->tiles[stage] + chunk * CHUNK_BYTES + offset) = {};
}

// A thread holds rows `row` and `row + 8`: score[4 * j + 2 * half + i] is token 8 * j + 2 * (lane % 4) + i.
DEVICE void score_partial(const Problem& p, const Inputs& inputs, const Instruction& in, Ring& ring, Loader& loader,
                          int tile) {
  const int thread = threadIdx.x % WARPGROUP, lane = thread & 31, warp = uniform(thread >> 5);
  const int row = warp * 16 + (lane >> 2);
  uint32_t query[STEPS][4];
  float scale[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    // Rows past the last repeat it, and are never stored.
    const int64_t source = int64_t(in.request) * p.rows + min(tile * TILE_ROWS + row + 8 * half, p.rows - 1);
    scale[half] = load_query(query, half, inputs.q + source * KEY_SIZE) * (p.scale_log2 * inputs.cache_scale);
    // There are registers for only one unrounded row, and the barrier keeps the assembler from loading both.
    if (ROWS == 64 && half == 0) named_sync(SCORER_SYNC, WARPGROUP);
  }

  float top[2] = {LOWEST, LOWEST}, total[2] = {};
  int tokens = in.length - in.first * PAGE_TOKENS;  // from this page to the request's end
#pragma unroll 1
  for (int left = in.last - in.first; left; --left, tokens -= PAGE_TOKENS, ring.advance()) {
    float score[32];
    mbarrier_wait(ring.loaded(), ring.parity);
    if (SPARSE) fence_async_proxy();
    const uint64_t keys = descriptor(ring.chunk(0));
    pin(query);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
      wgmma<true>(score, query[step], keys + (step / 4 * CHUNK_BYTES >> 4) + step % 4 * 2, step > 0);
    wgmma_commit();
    loader.fill(p, inputs);
    wgmma_wait<0>();
    pin(score);
    named_sync(SCORER_SYNC, WARPGROUP);  // no warp still reads the keys, so they may be overwritten

    if (tokens < PAGE_TOKENS + p.new_tokens - 1) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int later_tokens = max(0, p.new_tokens - 1 - (tile * TILE_ROWS + row + 8 * half) / p.heads);
        const int visible = tokens - later_tokens - 2 * (lane & 3);
#pragma unroll
        for (int i = 0; i < 16; ++i)
          if (8 * (i / 2) + i % 2 >= visible) score[4 * (i / 2) + 2 * half + i % 2] = -INFINITY;
      }
      if (!SPARSE) clear_values(ring.stage, tokens, thread);
    }

    if (warp * 16 < ROWS) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float best = fmaxf(score[2 * half], score[2 * half + 1]);
#pragma unroll
        for (int j = 1; j < 8; ++j) best = fmaxf(best, fmaxf(score[4 * j + 2 * half], score[4 * j + 2 * half + 1]));
        best = across_row(best, [](float a, float b) { return fmaxf(a, b); }) * scale[half];
        best = best > top[half] + HEADROOM ? best : top[half];
        const float rescale = fast_exp2(top[half] - best);
        if (lane % 4 == 0) shared->rescale[ring.stage][row + 8 * half] = rescale;
        top[half] = best;
        total[half] *= rescale;
      }
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        score[i] = fast_exp2(fmaf(score[i], scale[i / 2 % 2], -top[i / 2 % 2]));
        total[i / 2 % 2] += score[i];
      }
      const uint32_t fragment = swizzled(warp * 16 + (lane & 15), lane >> 4);  // ^ 32 * step: each 16 tokens
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const float* s = score + 8 * step;
        store_matrices(ring.chunk(ROPE_CHUNK) + (fragment ^ 32 * step),
                       {pack_f16(s[0], s[1]), pack_f16(s[2], s[3]), pack_f16(s[4], s[5]), pack_f16(s[6], s[7])});
      }
      if (left == 1)
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float sum = across_row(total[half], [](float a, float b) { return a + b; });
          if (lane % 4 || row + 8 * half >= p.rows_in(tile)) continue;
          shared->finish[ring.stage][row + 8 * half] = sum > 0 ? __fdividef(inputs.cache_scale, sum) : 0;
          if (in.target >= 0) p.log_sums_of(tile, row + 8 * half)[in.target] = top[half] + __log2f(sum);
        }
    }
    fence_async_proxy();
    mbarrier_arrive(ring.scored());
  }
}

// d (64 columns of the values x ROWS) += a (in registers) x b, in FP16.
#define DEFINE_ADD_PRODUCT(N, COUNT, A, B) \
  DEVICE void add_product(float (&d)[COUNT], const uint32_t (&a)[4], uint64_t b) { \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" REGS_##COUNT "}," \
                 " {" A "}, " B ", 1, 1, 1, 0;" \
                 : ACCS_##COUNT : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)); \
  }
DEFINE_ADD_PRODUCT(16, 8, "%8, %9, %10, %11", "%12")
DEFINE_ADD_PRODUCT(32, 16, "%16, %17, %18, %19", "%20")
DEFINE_ADD_PRODUCT(64, 32, "%32, %33, %34, %35", "%36")

// Reads 16 columns of 32 tokens, transposed as if each two columns were one 16-bit number. Lane 4g + t is then left
// with columns 2g and 2g + 1 of tokens 2t and 2t + 1 of each eight.
DEVICE void load_values(uint32_t (&r)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(row) : "memory");
}

// Column 2g becomes row g of a left operand, and column 2g + 1 row g + 8.
DEVICE void widen(uint32_t (&operands)[2][4], const uint32_t (&bytes)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    asm volatile("{.reg .b16 even, odd; mov.b32 {even, odd}, %2;"
                 " cvt.rn.f16x2.e4m3x2 %0, even; cvt.rn.f16x2.e4m3x2 %1, odd;}"
                 : "=r"(operands[i / 2][i % 2 * 2]), "=r"(operands[i / 2][i % 2 * 2 + 1])
                 : "r"(__byte_perm(bytes[i], 0, 0x3120)));
}

// Each of the eight warps owns 64 columns: sum[part][4 * j + 2 * odd + i] is column 16 * part + 2 * (lane / 4) + odd of
// them, in row 8 * j + 2 * (lane % 4) + i.
DEVICE void accumulate_partial(const Problem& p, const Instruction& in, Ring& ring, int tile, int warp) {
  const int lane = threadIdx.x % 32;
  const uint32_t values = warp / 2 * CHUNK_BYTES + swizzled(lane, warp % 2 * 4);  // ^ 16 * part
  float sum[4][ROWS / 2] = {};
#pragma unroll 1
  for (int left = in.last - in.first;;) {
    mbarrier_wait(ring.scored(), ring.parity);
    uint32_t bytes[4], operands[2][2][4];
    load_values(bytes, ring.chunk(0) + values);
    const float2* rescale = reinterpret_cast<const float2*>(shared->rescale[ring.stage]);
    const float2 sample = rescale[lane % (ROWS / 2)];
    if (__any_sync(~0u, sample.x != 1 || sample.y != 1))
#pragma unroll
      for (int j = 0; j < ROWS / 8; ++j) {
        const float2 by = rescale[4 * j + lane % 4];
#pragma unroll
        for (int i = 0; i < 16; ++i) sum[i / 4][4 * j + i % 4] *= i % 2 ? by.y : by.x;
      }
    const uint64_t weights = descriptor(ring.chunk(ROPE_CHUNK));
#pragma unroll
    for (int part = 0; part < 4; ++part) pin(sum[part]);
    // The next values are widened while the tensor cores read the last.
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      if (step >= 2) wgmma_wait<1>();
      widen(operands[step % 2], bytes);
      if (step < 7) load_values(bytes, ring.chunk(0) + (values ^ (step + 1) % 4 * 16) + (step + 1) / 4 * 32 * 128);
      pin(operands[step % 2]);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2; ++i) add_product(sum[step % 4], operands[step % 2][i], weights + step / 4 * 4 + 2 * i);
      wgmma_commit();
    }
    wgmma_wait<0>();
#pragma unroll
    for (int part = 0; part < 4; ++part) pin(sum[part]);
    if (!--left) break;
    mbarrier_arrive(ring.freed(), lane == 0);
    ring.advance();
  }

  uint32_t* to = reinterpret_cast<uint32_t*>(p.result_of(in, tile)) + (lane % 4 * VALUE_SIZE + 32 * warp + lane / 4);
#pragma unroll
  for (int i = 0; i < ROWS / 4; ++i) {
    const int offset = i / 2 * 8 + i % 2, row = offset + 2 * (lane % 4), at = i / 2 * 4 + i % 2;
    const float by = shared->finish[ring.stage][row];
    if (row < p.rows_in(tile))
#pragma unroll
      for (int part = 0; part < 4; ++part)
        to[offset * VALUE_SIZE / 2 + 8 * part] = pack_bf16(sum[part][at] * by, sum[part][at + 2] * by);
  }
  __syncwarp();
  mbarrier_arrive(ring.freed(), lane == 0);
  ring.advance();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    mla_fp8(const __grid_constant__ Problem p, const __grid_constant__ Inputs inputs) {
  asm volatile("griddepcontrol.launch_dependents;");  // the combine kernel may take each SM as it frees
  // The tiles of a request run side by side on the same pages, so that all but one find them in L2.
  const int tile = blockIdx.x % p.tiles, warp = uniform(threadIdx.x / 32);
  const Instruction* program = p.programs + blockIdx.x / p.tiles * p.depth;
  if (threadIdx.x < STAGES) {
    const Ring own{threadIdx.x};
    mbarrier_init(own.loaded(), SPARSE ? WARPGROUP : 1);
    mbarrier_init(own.scored(), WARPGROUP);
    mbarrier_init(own.freed(), 2 * WARPGROUP / 32);
    fence_async_proxy();
    asm volatile("prefetch.global.L1 [%0];" ::"l"(program));
    if (!SPARSE) asm volatile("prefetch.tensormap [%0];" ::"l"(&inputs.pages));
  }
  __syncthreads();
  Ring ring;
  if (warp < 8) {
    if (ROWS < 64) shed_registers<136>();
    else grow_registers<176>();
    for (; program->op != HALT; ++program) accumulate_partial(p, *program, ring, tile, warp);
  } else {
    if (ROWS < 64) grow_registers<232>();
    else shed_registers<152>();
    Loader loader{program};
    loader.look_up(p, inputs);
#pragma unroll 1
    for (int page = 0; page < AHEAD; ++page) loader.fill(p, inputs);
    for (; program->op != HALT; ++program) score_partial(p, inputs, *program, ring, loader, tile);
  }
}

extern "C" const char* mla_decode_fp8(const uint16_t* q, const uint8_t* cache, const int* table, uint4* out,
                                      const Instruction* programs, const Instruction* combines, uint4* partials,
                                      float* log_sums, const Sizes* n, float scale_log2, float cache_scale,
                                      cudaStream_t stream) {
  const int rows = n->new_tokens * n->heads, tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;
  const Problem p{table, out, programs, nullptr, combines, partials, log_sums, nullptr, nullptr, nullptr,
                  int(n->new_tokens), int(n->heads), rows, min(rows, TILE_ROWS), tiles, int(n->slots),
                  int(n->table_width), int(n->depth), 0, scale_log2};
  Inputs inputs{{}, cache, q, cache_scale};
  const uint64_t sizes[] = {KEY_SIZE, uint64_t(n->pages) * PAGE_TOKENS}, stride_bytes[] = {KEY_SIZE};
  const uint32_t box[] = {128, PAGE_TOKENS};
  if (const char* error = tensor_map(&inputs.pages, cache, 1, 2, sizes, stride_bytes, box)) return error;
  CUDA_TRY(cudaFuncSetAttribute(mla_fp8, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)));
  mla_fp8<<<n->workers * tiles, THREADS, sizeof(Shared), stream>>>(p, inputs);
  CUDA_TRY(cudaGetLastError());
  return launch_combine(p, n->combines, stream);
}
