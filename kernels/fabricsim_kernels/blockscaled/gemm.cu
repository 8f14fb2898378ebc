// FP8 GEMM for Hopper with a scale for each 1 x 128 activations and each 128 x 128 weights, dense or grouped.
//
// One block stays on each SM and takes tiles in turn. Two warps feed a ring of stages through the copy engine, and two
// copy each stage's scales. A consumer warpgroup multiplies a block of 128 of depth from zero on the tensor cores, then
// adds that product times its scales to a float32 total. Meanwhile the tensor cores run its next products or, where it
// has no registers for those, the other warpgroup's.
//
// Built with TILE_ROWS (64 or 128), TILE_COLUMNS and DEPTH (blocks in a stage) defined.
#include <algorithm>
#include <type_traits>

#include "hopper.cuh"

using namespace hopper;

constexpr int BLOCK = 128, BAND = 2048 / TILE_ROWS;  // a band's tiles take each column in turn, so its rows stay in L2
constexpr int CONSUMERS = TILE_ROWS / 64, WARPS = 4 * CONSUMERS, THREADS = 128 * (CONSUMERS + 1);
// A part is what one wgmma covers: 64 rows, and columns that share a scale.
constexpr int PART_COLUMNS = std::min(TILE_COLUMNS, BLOCK), PART_SIZE = PART_COLUMNS / 2;
constexpr int PARTS = TILE_COLUMNS / PART_COLUMNS, IN_FLIGHT = std::min(4, 256 / TILE_COLUMNS);

// A slab is a warp's 16 rows by 64 columns of the result, on their way out through the copy engine.
constexpr int SLABS = std::min(2, TILE_COLUMNS / 64), SLAB_BYTES = 2048;
constexpr int X_BYTES = TILE_ROWS * BLOCK, WEIGHT_BYTES = TILE_COLUMNS * BLOCK, SCALE_BYTES = 4 * TILE_ROWS + 16;
constexpr int STAGE_BYTES = DEPTH * (X_BYTES + WEIGHT_BYTES), OUT_BYTES = WARPS * SLABS * SLAB_BYTES;
constexpr int STAGES = std::min(16, (227 * 1024 - OUT_BYTES) / (STAGE_BYTES + DEPTH * SCALE_BYTES + 16));
constexpr int OUT_AT = STAGES * STAGE_BYTES, SCALES_AT = OUT_AT + OUT_BYTES;
constexpr int BARRIERS_AT = SCALES_AT + STAGES * DEPTH * SCALE_BYTES, SHARED_BYTES = BARRIERS_AT + 16 * STAGES;

struct Problem {
  CUtensorMap x, weight, slabs;
  const float* x_scales;       // [blocks, m]
  const float* weight_scales;  // [groups, column_blocks, blocks]
  const int* ends;             // of each group's rows; null for a dense product
  uint16_t* out;
  // A round is a stage's worth of blocks, and x_bytes what is loaded of one block of x.
  int m, n, groups, blocks, rounds, column_blocks, column_tiles, x_bytes;
};

struct Ring {
  uint32_t base, stage = 0, parity = 0;
  DEVICE uint32_t x() const { return base + stage * STAGE_BYTES; }
  DEVICE uint32_t weight() const { return x() + DEPTH * X_BYTES; }
  DEVICE uint32_t scales(int block) const { return base + SCALES_AT + (stage * DEPTH + block) * SCALE_BYTES; }
  DEVICE uint32_t full() const { return base + BARRIERS_AT + 16 * stage; }
  DEVICE uint32_t empty() const { return full() + 8; }
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// Steps through this block's tiles. Every lane of a warp must call `next`.
struct Tiles {
  int group = 0, row, end, column;
  int index = blockIdx.x, passed_groups = 0, passed_tiles = 0;

  // Lanes count the tiles of 32 groups at a time. Leaves the group's rows, and gives the tile's place among its tiles.
  DEVICE int find_group(const Problem& p) {
    const int lane = threadIdx.x % 32;
    for (; passed_groups < p.groups; passed_groups += 32) {
      auto end_of = [&](int group) { return group < 0 ? 0 : min(max(p.ends[min(group, p.groups - 1)], 0), p.m); };
      const int first = end_of(passed_groups + lane - 1), last = max(first, end_of(passed_groups + lane));
      const int tiles = (last - first + TILE_ROWS - 1) / TILE_ROWS * p.column_tiles;
      int through = tiles;
#pragma unroll
      for (int step = 1; step < 32; step *= 2) {
        const int earlier = __shfl_up_sync(~0u, through, step);
        if (lane >= step) through += earlier;
      }
      through += passed_tiles;
      if (const uint32_t beyond = __ballot_sync(~0u, through > index)) {
        const int owner = __ffs(beyond) - 1;
        group = passed_groups + owner, row = __shfl_sync(~0u, first, owner), end = __shfl_sync(~0u, last, owner);
        return index - __shfl_sync(~0u, through - tiles, owner);
      }
      passed_tiles = __shfl_sync(~0u, through, 31);
    }
    return 0;
  }

  DEVICE bool next(const Problem& p) {
    row = 0, end = p.ends ? 0 : p.m;
    const int place = p.ends ? find_group(p) : index, row_tiles = (end - row + TILE_ROWS - 1) / TILE_ROWS;
    if (place >= row_tiles * p.column_tiles) return false;
    const int above = place / (BAND * p.column_tiles) * BAND, height = min(BAND, row_tiles - above);
    const int within = place - above * p.column_tiles;
    row += (above + within % height) * TILE_ROWS, column = within / height * TILE_COLUMNS;
    index += gridDim.x;
    return true;
  }
};

// Each of two warps fills every other stage.
DEVICE void load_operands(const Problem& p, Ring ring, bool mine) {
  for (Tiles tile; tile.next(p); __syncwarp())
    if (threadIdx.x % 32 == 0)
#pragma unroll 1
      for (int block = 0; block < p.blocks; block += DEPTH, ring.advance(), mine = !mine) {
        if (!mine) continue;
        mbarrier_wait(ring.empty(), ring.parity ^ 1);
        mbarrier_expect(ring.full(), DEPTH * (p.x_bytes + WEIGHT_BYTES));
        tma_load(ring.weight(), &p.weight, ring.full(), 0, tile.column, block, tile.group);
        tma_load(ring.x(), &p.x, ring.full(), 0, tile.row, block, 0);
      }
}

// A group may start at any row, which the copy engine's alignment would not allow. Blocks past the last get zeros.
DEVICE void load_scales(const Problem& p, Ring ring, bool mine) {
  const int lane = threadIdx.x % 32;
  for (Tiles tile; tile.next(p);) {
    const int column_block = min(tile.column / BLOCK + lane, p.column_blocks - 1), rows = tile.end - tile.row - lane;
    const float* of_weight = p.weight_scales + (tile.group * p.column_blocks + column_block) * p.blocks;
#pragma unroll 1
    for (int first = 0; first < p.blocks; first += DEPTH, ring.advance(), mine = !mine) {
      if (!mine) continue;
      mbarrier_wait(ring.empty(), ring.parity ^ 1);
#pragma unroll
      for (int i = 0; i < DEPTH; ++i) {
        const int block = min(first + i, p.blocks - 1);
        auto copy = [&](int place, const float* from) {
          asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                       ::"r"(ring.scales(i) + 4 * place), "l"(from), "r"(block == first + i ? 4 : 0) : "memory");
        };
#pragma unroll
        for (int row = 0; row < TILE_ROWS; row += 32)
          if (row < rows) copy(row + lane, p.x_scales + (block * p.m + tile.row + lane) + row);
        if (lane < PARTS) copy(TILE_ROWS + lane, of_weight + block);
      }
      mbarrier_arrive_after_copies(ring.full());
    }
  }
}

// Fetching into L2 is safe while the kernel before still runs, whatever that writes.
DEVICE void prefetch_weights(const Problem& p) {
  Tiles tile;
  const int round = threadIdx.x % 32;
  if (!p.ends && tile.next(p) && round < min(p.rounds, STAGES))
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%3, %1, %2, %3}];"
                 ::"l"(&p.weight), "r"(tile.column), "r"(round * DEPTH), "r"(0) : "memory");
}

DEVICE float load_float(uint32_t address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
  return value;
}

// Writes a warp's 16 rows of 64 columns through the copy engine, so that the next tile starts meanwhile.
DEVICE void store_slab(const Problem& p, const float* total, int row, int column, uint32_t slab) {
  const int lane = threadIdx.x % 32;
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(SLABS - 1) : "memory");
  __syncwarp();
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const float* d = total + step * 8;
    store_matrices(slab + swizzled(lane % 16, step * 2 + lane / 16),
                   {pack_bf16(d[0], d[1]), pack_bf16(d[2], d[3]), pack_bf16(d[4], d[5]), pack_bf16(d[6], d[7])});
  }
  fence_async_proxy();
  __syncwarp();
  if (lane == 0)
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
                 " cp.async.bulk.commit_group;" ::"l"(&p.slabs), "r"(slab), "r"(column), "r"(row) : "memory");
}

// The copy engine cannot stop at a group's end, so the rows before it go straight from the registers.
DEVICE void store_directly(const Problem& p, const float (&total)[PART_SIZE], int row, int end, int column) {
  row += threadIdx.x % 32 / 4;
  uint32_t* to = reinterpret_cast<uint32_t*>(p.out + int64_t(row) * p.n + column) + threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < PART_SIZE / 2; ++i)
    if (row + i % 2 * 8 < end && column + i / 2 * 8 < p.n)
      to[i % 2 * 4 * p.n + i / 2 * 4] = pack_bf16(total[2 * i], total[2 * i + 1]);
}

template <int COUNT, typename Body> DEVICE void unrolled(Body body) {
  if constexpr (COUNT > 1) unrolled<COUNT - 1>(body);
  body(std::integral_constant<int, COUNT - 1>{});
}

// Adds ROUNDS stages to the totals. A step is one part of one block, and up to IN_FLIGHT steps run at once.
template <int ROUNDS> DEVICE void add_rounds(const Problem& p, float (&total)[PARTS][PART_SIZE], Ring& ring, int warp) {
  constexpr int STAGE_STEPS = DEPTH * PARTS, STEPS = ROUNDS * STAGE_STEPS;
  const int lane = threadIdx.x % 32;
  float products[IN_FLIGHT][PART_SIZE];
  Ring ahead = ring;
  unrolled<STEPS + IN_FLIGHT - 1>([&](auto index) {
    constexpr int STARTING = decltype(index)::value, ENDING = STARTING - (IN_FLIGHT - 1);
    if constexpr (STARTING < STEPS) {
      constexpr int STEP = STARTING % STAGE_STEPS;
      if (STEP == 0) mbarrier_wait(ahead.full(), ahead.parity);
      const uint64_t x = descriptor(ahead.x()) + (STEP / PARTS * p.x_bytes + warp / 4 * 64 * BLOCK) / 16u;
      const uint64_t weight = descriptor(ahead.weight()) + STEP * PART_COLUMNS * BLOCK / 16;
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4; ++i) wgmma<true>(products[STARTING % IN_FLIGHT], x + 2 * i, weight + 2 * i, i > 0);
      wgmma_commit();
      if (STEP == STAGE_STEPS - 1) ahead.advance();
    }
    if constexpr (ENDING >= 0) {
      constexpr int STEP = ENDING % STAGE_STEPS, PART = STEP % PARTS;
      const uint32_t scales = ring.scales(STEP / PARTS), of_rows = scales + 4 * (warp * 16 + lane / 4);
      const float of_weight = load_float(scales + 4 * (TILE_ROWS + PART));
      const float scale[2] = {load_float(of_rows) * of_weight, load_float(of_rows + 32) * of_weight};
      wgmma_wait<(STARTING < STEPS ? STARTING : STEPS - 1) - ENDING>();
      auto& product = products[ENDING % IN_FLIGHT];
      pin(product);
      if (STEP == STAGE_STEPS - 1) mbarrier_arrive(ring.empty(), lane == 0), ring.advance();
#pragma unroll
      for (int i = 0; i < PART_SIZE; ++i) total[PART][i] = fmaf(product[i], scale[i / 2 % 2], total[PART][i]);
      pin(total[PART]);
    }
  });
}

// No product stays in flight around the loop, so each pass takes a run of stages and drains only at its end.
DEVICE void add_in_runs(const Problem& p, float (&total)[PARTS][PART_SIZE], Ring& ring, int warp) {
  constexpr int RUN = 8 / DEPTH;
  int left = p.rounds;
#pragma unroll 1
  for (; left >= RUN; left -= RUN) add_rounds<RUN>(p, total, ring, warp);
  if (RUN > 4 && left & 4) add_rounds<4>(p, total, ring, warp);
  if (RUN > 2 && left & 2) add_rounds<2>(p, total, ring, warp);
  if (left & 1) add_rounds<1>(p, total, ring, warp);
}

// As mbarrier_wait, for a whole warp. The compiler then keeps the ring in uniform registers.
DEVICE void warp_wait(uint32_t barrier, uint32_t parity) {
  asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra.uni AGAIN;}"
               ::"r"(barrier), "r"(parity) : "memory");
}

// The widest tile has registers for one product, so what the next one needs is readied while this one runs. Both parts
// take x from registers, since reading it for each would ask more of shared memory than it can give.
DEVICE void add_one_by_one(const Problem& p, float (&total)[PARTS][PART_SIZE], Ring& ring, int warp) {
  static_assert(IN_FLIGHT > 1 || DEPTH == 1);
  const int lane = threadIdx.x % 32;
  const uint32_t own_x = swizzled(warp * 16 + lane % 16, lane / 16), own_scales = 4 * (warp * 16 + lane / 4);
  float product[PART_SIZE];
  uint32_t x[4][4];
  auto load_x = [&] {
#pragma unroll
    for (int i = 0; i < 4; ++i) load_matrices(x[i], ring.x() + (own_x ^ 32 * i));
  };
  warp_wait(ring.full(), ring.parity);
  load_x();
  ring.stage = uniform(ring.stage), ring.parity = uniform(ring.parity);
#pragma unroll 1
  for (int left = p.blocks - 1; left >= 0; --left) {
    // Only the low half of a descriptor moves.
    const uint32_t low = descriptor(ring.x());
    auto weight = [&](uint32_t bytes) { return descriptor(0) >> 32 << 32 | (low + (X_BYTES + bytes) / 16); };
    const Ring used = ring;
    float of_rows[2];
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4; ++i) wgmma<true>(product, x[i], weight(part * PART_COLUMNS * BLOCK + 32 * i), i > 0);
      wgmma_commit();
      const uint32_t scales = used.scales(0);
      if (part == 0) of_rows[0] = load_float(scales + own_scales), of_rows[1] = load_float(scales + own_scales + 32);
      const float of_weight = load_float(scales + 4 * (TILE_ROWS + part));
      float scale[2] = {of_rows[0] * of_weight, of_rows[1] * of_weight};
      pin(scale);
      if (part == PARTS - 1) {
        ring.advance();
        // After the last block there is no stage to wait for, and the x that is loaded goes unused.
        warp_wait(left ? ring.full() : used.full(), left ? ring.parity : used.parity);
      }
      wgmma_wait<0>();
      pin(product), pin(x);
      if (part == PARTS - 1) load_x(), mbarrier_arrive(used.empty(), lane == 0);
#pragma unroll
      for (int i = 0; i < PART_SIZE; ++i) total[part][i] = fmaf(product[i], scale[i / 2 % 2], total[part][i]);
      pin(total[part]);
    }
  }
}

DEVICE void consume(const Problem& p, Ring ring, int warp) {
  for (Tiles tile; tile.next(p);) {
    float total[PARTS][PART_SIZE];
#pragma unroll
    for (int i = 0; i < PARTS * PART_SIZE; ++i) total[i / PART_SIZE][i % PART_SIZE] = 0;
    if constexpr (IN_FLIGHT == 1) add_one_by_one(p, total, ring, warp);
    else add_in_runs(p, total, ring, warp);
    const int row = tile.row + warp * 16;
    if constexpr (SLABS > 0)
      if (row + 16 <= tile.end) {
#pragma unroll
        for (int slab = 0; slab < TILE_COLUMNS / 64; ++slab) {
          const int part = slab * 64 / PART_COLUMNS, first = slab * 64 % PART_COLUMNS;
          store_slab(p, total[part] + first / 2, row, tile.column + slab * 64,
                     ring.base + OUT_AT + (warp * SLABS + (slab & (SLABS - 1))) * SLAB_BYTES);
        }
        continue;
      }
#pragma unroll
    for (int part = 0; part < PARTS; ++part)
      store_directly(p, total[part], row, tile.end, tile.column + part * PART_COLUMNS);
  }
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

__global__ void __launch_bounds__(THREADS, 1) block_scaled_gemm(const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) uint8_t shared[];
  const Ring ring{shared_address(shared)};
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x < STAGES) {
    const Ring own{ring.base, threadIdx.x};
    mbarrier_init(own.full(), 1 + 32), mbarrier_init(own.empty(), WARPS);
    fence_async_proxy();
  }
  if (warp == WARPS) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&p.x));
    prefetch_weights(p);
  }
  __syncthreads();
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (warp >= WARPS) {
    if (CONSUMERS > 1) shed_registers<40>();
    if (warp < WARPS + 2) load_operands(p, ring, warp % 2 == 0);
    else load_scales(p, ring, warp % 2 == 0);
  } else {
    if (CONSUMERS > 1) grow_registers<232>();
    consume(p, ring, warp);
  }
}

extern "C" const char* multiply(const void* x, const float* x_scales, const void* weight, const float* weight_scales,
                                const int* ends, uint16_t* out, int64_t m, int64_t n, int64_t k, int64_t groups,
                                int64_t sms, cudaStream_t stream) {
  auto describe = [&](CUtensorMap* map, const void* data, uint64_t rows, uint64_t planes, uint32_t box_rows) {
    const uint64_t sizes[] = {BLOCK, rows, uint64_t(k / BLOCK), planes}, bytes[] = {uint64_t(k), BLOCK, rows * k};
    const uint32_t box[] = {BLOCK, box_rows, DEPTH, 1};
    return tensor_map(map, data, 1, 4, sizes, bytes, box);
  };
  // Rows that do not exist are not loaded. What the stage holds in their place is never stored.
  const int x_rows = std::min<int64_t>((m + 7) / 8 * 8, TILE_ROWS);
  const uint64_t out_sizes[] = {uint64_t(n), uint64_t(m)}, out_bytes[] = {2 * uint64_t(n)};
  const uint32_t slab[] = {64, 16};
  Problem p{};
  const char* error = describe(&p.x, x, m, 1, x_rows);
  if (!error) error = describe(&p.weight, weight, n, groups, TILE_COLUMNS);
  if (!error) error = tensor_map(&p.slabs, out, 2, 2, out_sizes, out_bytes, slab);
  if (error) return error;
  p.x_scales = x_scales, p.weight_scales = weight_scales, p.ends = ends, p.out = out;
  p.m = m, p.n = n, p.groups = groups, p.blocks = k / BLOCK, p.rounds = (p.blocks + DEPTH - 1) / DEPTH;
  p.column_blocks = (n + BLOCK - 1) / BLOCK, p.column_tiles = (n + TILE_COLUMNS - 1) / TILE_COLUMNS;
  p.x_bytes = x_rows * BLOCK;

  const int64_t busy_groups = std::min(m, groups), most_row_tiles = (m - busy_groups) / TILE_ROWS + busy_groups;
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const dim3 grid(std::min(most_row_tiles * p.column_tiles, sms));
  const cudaLaunchConfig_t config{grid, dim3(THREADS), SHARED_BYTES, stream, &early, 1};
  CUDA_TRY(cudaFuncSetAttribute(block_scaled_gemm, cudaFuncAttributeMaxDynamicSharedMemorySize, SHARED_BYTES));
  CUDA_TRY(cudaLaunchKernelEx(&config, block_scaled_gemm, p));
  return nullptr;
}
