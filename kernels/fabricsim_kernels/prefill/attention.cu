// Prefill attention for Hopper, after FlashAttention-3 (Shah et al., 2024).
//
// One thread block stays on each SM and draws tiles of queries from a counter. A producer warp feeds shared memory
// through the copy engine; each consumer warpgroup owns 64 queries. A consumer's step issues the scores of one block
// of keys and the value product of the block before, then runs the softmax while the tensor cores work. The steps run
// on across tiles, so the tensor cores do not drain between them.
//
// Built with HEAD_QK, HEAD_V, BLOCK_KEYS and FP8 defined.
#include <algorithm>
#include <type_traits>

#include "hopper.cuh"
#include "softmax.cuh"

using namespace hopper;
using Softmax = std::conditional_t<FP8, Fp8Softmax, Bf16Softmax>;

constexpr int CONSUMERS = 2, STAGES = FP8 ? 4 : 2;
constexpr int TILE_QUERIES = 64 * CONSUMERS, THREADS = 128 * (CONSUMERS + 1), WARPS = 4 * CONSUMERS;
constexpr int ELEMENT_BYTES = FP8 ? 1 : 2, V_COLUMNS = Softmax::V_COLUMNS;
// A slab is 128 bytes of each row; a wgmma takes 32 bytes of depth.
constexpr int QK_SLABS = HEAD_QK * ELEMENT_BYTES / 128;
constexpr int QK_DEPTHS = HEAD_QK * ELEMENT_BYTES / 32, PV_DEPTHS = BLOCK_KEYS * ELEMENT_BYTES / 32;
constexpr int Q_SLAB = TILE_QUERIES * 128, KV_SLAB = BLOCK_KEYS * 128;
constexpr int Q_BYTES = QK_SLABS * Q_SLAB, K_BYTES = QK_SLABS * KV_SLAB;
constexpr int V_BYTES = BLOCK_KEYS * V_COLUMNS * ELEMENT_BYTES, SCALE_BYTES = FP8 ? sizeof(BlockScales) : 0;
constexpr int Q_BUFFERS = 2 * Q_BYTES + STAGES * (K_BYTES + V_BYTES) + WARPS * 2048 <= 226 * 1024 ? 2 : 1;

// Offsets into shared memory.
constexpr int Q_AT = 0, K_AT = Q_AT + Q_BUFFERS * Q_BYTES, V_AT = K_AT + STAGES * K_BYTES;
constexpr int OUT_AT = V_AT + STAGES * V_BYTES, Q_BARRIERS = OUT_AT + WARPS * 2048;
constexpr int K_BARRIERS = Q_BARRIERS + 16 * Q_BUFFERS, V_BARRIERS = K_BARRIERS + 16 * STAGES;
constexpr int TILE_AT = V_BARRIERS + 16 * STAGES, SCALES_AT = TILE_AT + 16 * Q_BUFFERS;
constexpr int SHARED_BYTES = SCALES_AT + STAGES * SCALE_BYTES;
static_assert(SHARED_BYTES <= 227 * 1024);

struct Problem {
  CUtensorMap q, k, v;
  const uint8_t* packed_v;  // FP8 only, as are the scales
  const float* q_scales;
  const BlockScales* kv_scales;
  uint16_t* out;
  int* counter;
  int q_len, kv_len, heads, kv_heads, all_heads, q_tiles, kv_blocks, section_heads;
  int reach;  // query i sees keys up to i + reach
  float scale_log2;
};

struct __align__(16) Tile {
  int first_query, batch, head, blocks;  // no blocks: the work is done
};

// A ring of buffers, each with a barrier for full and one for empty.
template <int BARRIERS, int SIZE> struct Ring {
  uint32_t base, slot = 0, parity = 0;
  DEVICE uint32_t full() const { return base + BARRIERS + 16 * slot; }
  DEVICE uint32_t empty() const { return full() + 8; }
  DEVICE void advance() {
    if (++slot == SIZE) slot = 0, parity ^= 1;
  }
  DEVICE void init() {
    for (slot = 0; slot < SIZE; ++slot) mbarrier_init(full(), 1), mbarrier_init(empty(), WARPS);
  }
  DEVICE void wait_empty() const { mbarrier_wait(empty(), parity ^ 1); }
  DEVICE void wait_full() const { mbarrier_wait(full(), parity); }
  DEVICE void release(bool when = true) const { mbarrier_arrive(empty(), when && threadIdx.x % 32 == 0); }
};
using QRing = Ring<Q_BARRIERS, Q_BUFFERS>;
using KRing = Ring<K_BARRIERS, STAGES>;
using VRing = Ring<V_BARRIERS, STAGES>;

// Heads go in sections whose keys and values fit in L2, and a section's longest tiles go first. Counting from the end
// puts the one short section at the start, where it cannot unbalance the finish.
DEVICE Tile tile_at(const Problem& p, int index) {
  const int from_end = p.all_heads * p.q_tiles - 1 - index;
  if (from_end < 0) return {};
  const int first_head = from_end / (p.section_heads * p.q_tiles) * p.section_heads;
  const int within = from_end - first_head * p.q_tiles, heads = min(p.section_heads, p.all_heads - first_head);
  const int head = first_head + within % heads, first_query = within / heads * TILE_QUERIES;
  const int keys = min(p.kv_len, first_query + TILE_QUERIES + p.reach);
  return {first_query, head / p.heads, head % p.heads, (keys + BLOCK_KEYS - 1) / BLOCK_KEYS};
}

DEVICE void produce(const Problem& p, uint8_t* shared) {
  const uint32_t base = shared_address(shared);
  QRing q{base};
  KRing k{base};
  VRing v{base};
  for (int index = blockIdx.x;; index = p.counter ? gridDim.x + atomicAdd(p.counter, 1) : index + gridDim.x) {
    const Tile tile = tile_at(p, index);
    const int kv_head = tile.head / (p.heads / p.kv_heads);
    const int first_block = (tile.batch * p.kv_heads + kv_head) * p.kv_blocks;
    auto load_k = [&](int block) {
      k.wait_empty();
      mbarrier_expect(k.full(), K_BYTES + SCALE_BYTES);
      if (FP8)
        bulk_load(base + SCALES_AT + k.slot * SCALE_BYTES, p.kv_scales + first_block + block, k.full(), SCALE_BYTES);
      for (int slab = 0; slab < QK_SLABS; ++slab)
        tma_load(base + K_AT + k.slot * K_BYTES + slab * KV_SLAB, &p.k, k.full(), slab * 64, block * BLOCK_KEYS,
                 kv_head, tile.batch);
      k.advance();
    };
    // The first keys go ahead of the queries, whose buffer frees later.
    if (tile.blocks) load_k(tile.blocks - 1);
    else k.wait_empty(), mbarrier_arrive(k.full());
    q.wait_empty();
    reinterpret_cast<Tile*>(shared + TILE_AT)[q.slot] = tile;
    if (!tile.blocks) return mbarrier_arrive(q.full());
    mbarrier_expect(q.full(), Q_BYTES);
    for (int slab = 0; slab < QK_SLABS; ++slab)
      tma_load(base + Q_AT + q.slot * Q_BYTES + slab * Q_SLAB, &p.q, q.full(), slab * 64, tile.first_query,
               tile.head, tile.batch);
    q.advance();
    for (int block = tile.blocks - 1; block >= 0; --block) {
      if (block) load_k(block - 1);
      v.wait_empty();
      mbarrier_expect(v.full(), V_BYTES);
      const uint32_t to = base + V_AT + v.slot * V_BYTES;
      if (FP8) {
        bulk_load(to, p.packed_v + int64_t(first_block + block) * V_BYTES, v.full(), V_BYTES);
      } else {
        for (int slab = 0; slab < HEAD_V / 64; ++slab)
          tma_load(to + slab * KV_SLAB, &p.v, v.full(), slab * 64, block * BLOCK_KEYS, kv_head, tile.batch);
      }
      v.advance();
    }
  }
}

struct Consumer {
  const Problem& p;
  uint8_t* const shared;
  const uint32_t base;
  const int group, warp, lane;
  QRing q{base};
  KRing k{base};
  VRing v{base};
  Tile tile;
  Scores scores;
  Softmax::Weights weights;
  Softmax::Out out;
  Softmax softmax;

  DEVICE int row(int half) const { return tile.first_query + warp * 16 + half * 8 + lane / 4; }

  // The warpgroups take turns to issue, so that one's softmax falls under the other's products.
  DEVICE void take_turn() { named_sync(1 + group, 256); }
  DEVICE void pass_turn() { named_arrive(1 + (group + 1) % CONSUMERS, 256); }

  DEVICE bool next_tile() {
    q.wait_full();
    tile = reinterpret_cast<const Tile*>(shared + TILE_AT)[q.slot];
    if (!tile.blocks) return false;
    const float* q_scales = p.q_scales + int64_t(tile.batch * p.heads + tile.head) * ((p.q_len + 63) & -64);
    for (int half = 0; half < 2; ++half)
      softmax.scale_row(half, p.scale_log2 * (FP8 ? __ldg(q_scales + min(row(half), p.q_len - 1)) : 1));
    return true;
  }

  DEVICE void read_scales() { softmax.scale_block(reinterpret_cast<const BlockScales*>(shared + SCALES_AT)[k.slot]); }

  DEVICE void issue_scores() {
    const uint64_t a = descriptor(base + Q_AT + q.slot * Q_BYTES + group * 64 * 128);
    const uint64_t b = descriptor(base + K_AT + k.slot * K_BYTES);
    wgmma_fence();
#pragma unroll
    for (int depth = 0; depth < QK_DEPTHS; ++depth) {
      const int slab = depth / 4, bytes = depth % 4 * 32;
      wgmma<FP8>(scores, a + (slab * Q_SLAB + bytes) / 16, b + (slab * KV_SLAB + bytes) / 16, depth > 0);
    }
    wgmma_commit();
  }

  DEVICE void issue_values() {
    v.wait_full();
    pin(out);
    softmax.correct(out);
    const uint32_t at = base + V_AT + v.slot * V_BYTES;
    const uint64_t b = FP8 ? descriptor(at, V_COLUMNS * 16, 128, false) : descriptor(at, KV_SLAB);
    pin(out), pin(weights);
    wgmma_fence();
#pragma unroll
    for (int depth = 0; depth < PV_DEPTHS; ++depth)
      wgmma<FP8, !FP8>(out, weights[depth], b + depth * (FP8 ? V_COLUMNS * 32 : 16 * 128) / 16, !FP8 || depth > 0);
    wgmma_commit();
  }

  template <int PENDING> DEVICE void await_scores(int block) {
    wgmma_wait<PENDING>();
    pin(scores);
    k.release(), k.advance();
    q.release(block == 0);
  }

  DEVICE void await_values() {
    wgmma_wait<0>();
    pin(out), pin(weights);
    v.release(), v.advance();
  }

  DEVICE void mask(int block) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int last = min(p.kv_len - 1, row(half) + p.reach) - block * BLOCK_KEYS - lane % 4 * 2;
#pragma unroll
      for (int i = 0; i < BLOCK_KEYS / 4; ++i)
        if (i / 2 * 8 + i % 2 > last) scores[i / 2 * 4 + half * 2 + i % 2] = -INFINITY;
    }
  }

  template <bool MASKED, bool FIRST = false> DEVICE void step(int block) {
    read_scales();
    take_turn();
    issue_scores();
    issue_values();
    pass_turn();
    await_scores<1>(block);
    if (MASKED) mask(block);
    softmax.raise_peaks<FIRST>(scores);
    softmax.exponentiate(scores);
    pin(scores);
    // Waiting for the next keys here also stops the assembler from hoisting the wait below over the softmax.
    k.wait_full();
    await_values();
    softmax.pack(scores, weights);
  }

  // Each warp turns its 16 rows through shared memory, so that it stores whole 128-byte lines.
  DEVICE void store(const Tile& done) {
    softmax.normalize(out);
    const int staging = OUT_AT + warp * 2048, first_row = done.first_query + warp * 16 + lane / 8;
    uint16_t* to = p.out + ((int64_t(done.batch) * p.q_len + first_row) * p.heads + done.head) * HEAD_V + lane % 8 * 8;
#pragma unroll
    for (int slab = 0; slab < HEAD_V / 64; ++slab) {
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        const float* o = out + slab * 32 + part * 8;
        uint32_t packed[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) packed[i] = pack_bf16(o[2 * i], o[2 * i + 1]);
        store_matrices(base + staging + swizzled(lane % 16, part * 2 + lane / 16), packed);
      }
      __syncwarp();
#pragma unroll
      for (int rows = 0; rows < 16; rows += 4) {
        const uint4 chunk = *reinterpret_cast<const uint4*>(shared + staging + swizzled(rows + lane / 8, lane % 8));
        if (first_row + rows < p.q_len) *reinterpret_cast<uint4*>(to + rows * p.heads * HEAD_V + slab * 64) = chunk;
      }
      __syncwarp();
    }
  }

  DEVICE void run() {
    if (group == CONSUMERS - 1) pass_turn();
    next_tile();
    k.wait_full();
    read_scales();
    take_turn();
    issue_scores();
    pass_turn();
    await_scores<0>(tile.blocks - 1);
    mask(tile.blocks - 1);
    softmax.raise_peaks<true>(scores);
    softmax.exponentiate(scores);
    pin(scores);
    k.wait_full();
    softmax.pack(scores, weights);
    Tile done;
    while (true) {
#pragma unroll
      for (int i = 0; i < V_COLUMNS / 2; ++i) out[i] = 0;
      // Keys run backwards, from the blocks that need a mask to those that every query sees whole.
      const int whole_blocks = (tile.first_query + group * 64 + p.reach + 1) / BLOCK_KEYS;
      int block = tile.blocks - 2;
#pragma unroll 1
      for (; block >= whole_blocks; --block) step<true>(block);
#pragma unroll 1
      for (; block >= 0; --block) step<false>(block);
      done = tile;
      q.advance();
      softmax.end_rows();
      if (!next_tile()) break;
      step<true, true>(tile.blocks - 1);  // ends one tile and begins the next
      store(done);
    }
    take_turn();
    issue_values();
    if (group != CONSUMERS - 1) pass_turn();
    await_values();
    store(done);
  }
};

__global__ void __launch_bounds__(THREADS, 1) prefill_attention(const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) uint8_t shared[];
  const uint32_t base = shared_address(shared);
  if (threadIdx.x == 0) {
    QRing{base}.init(), KRing{base}.init(), VRing{base}.init();
    fence_async_proxy();
  }
  __syncthreads();
  const int warp = uniform(threadIdx.x / 32);
  if (warp >= WARPS) {
    shed_registers<24>();
    if (threadIdx.x == WARPS * 32) produce(p, shared);
  } else {
    grow_registers<240>();
    Consumer{p, shared, base, warp / 4, warp, int(threadIdx.x % 32)}.run();
  }
}

// `strides` holds the batch, token and head strides of q, k and v, in elements.
extern "C" const char* attend(const void* q, const void* k, const void* v, const float* q_scales,
                              const BlockScales* kv_scales, uint16_t* out, int* counter, const int64_t* strides,
                              int64_t batch, int64_t q_len, int64_t kv_len, int64_t heads, int64_t kv_heads,
                              int64_t causal, float scale, int64_t sms, int64_t l2_bytes, cudaStream_t stream) {
  auto describe = [&](CUtensorMap* map, const void* data, const int64_t* stride, int size, int tokens, int count,
                      int rows) {
    const uint64_t sizes[] = {uint64_t(size), uint64_t(tokens), uint64_t(count), uint64_t(batch)};
    const uint64_t bytes[] = {uint64_t(stride[1] * ELEMENT_BYTES), uint64_t(stride[2] * ELEMENT_BYTES),
                              uint64_t(stride[0] * ELEMENT_BYTES)};
    const uint32_t box[] = {128 / ELEMENT_BYTES, uint32_t(rows), 1, 1};
    return tensor_map(map, data, ELEMENT_BYTES, 4, sizes, bytes, box);
  };
  CUDA_TRY(cudaFuncSetAttribute(prefill_attention, cudaFuncAttributeMaxDynamicSharedMemorySize, SHARED_BYTES));
  Problem p{};
  const char* error = describe(&p.q, q, strides, HEAD_QK, q_len, heads, TILE_QUERIES);
  if (!error) error = describe(&p.k, k, strides + 3, HEAD_QK, kv_len, kv_heads, BLOCK_KEYS);
  if (!error && !FP8) error = describe(&p.v, v, strides + 6, HEAD_V, kv_len, kv_heads, BLOCK_KEYS);
  if (error) return error;
  p.packed_v = static_cast<const uint8_t*>(v), p.q_scales = q_scales, p.kv_scales = kv_scales, p.out = out;
  p.q_len = q_len, p.kv_len = kv_len, p.heads = heads, p.kv_heads = kv_heads, p.all_heads = batch * heads;
  p.q_tiles = (q_len + TILE_QUERIES - 1) / TILE_QUERIES, p.kv_blocks = (kv_len + BLOCK_KEYS - 1) / BLOCK_KEYS;
  p.reach = causal ? kv_len - q_len : kv_len;
  p.scale_log2 = scale * M_LOG2E;
  const int64_t fitting = causal ? l2_bytes / (kv_len * (HEAD_QK + HEAD_V) * ELEMENT_BYTES) : 1;
  p.section_heads = std::min(std::max<int64_t>(fitting, 1), batch * kv_heads) * (heads / kv_heads);
  const int64_t tiles = p.all_heads * p.q_tiles;
  // Tiles of equal length, or a single wave of them, are dealt out in turn and need no counter.
  if (causal && tiles > sms) {
    p.counter = counter;
    CUDA_TRY(cudaMemsetAsync(counter, 0, sizeof(int), stream));
  }
  prefill_attention<<<std::min(tiles, sms), THREADS, SHARED_BYTES, stream>>>(p);
  CUDA_TRY(cudaGetLastError());
  return nullptr;
}
