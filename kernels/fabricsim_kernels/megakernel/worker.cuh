// An SM's two sides. The loader runs ahead through the program and fills a ring of stages with weights and cached
// keys, which depend on nothing. The worker's eight warps wait for the counter and then empty the ring.
#pragma once
#include "program.cuh"
#include "ptx.cuh"

// A stage is 16 rows. It has room to pad each, which spreads a column over the banks.
constexpr int STAGE_ROWS = 16, ROW_BYTES = 2048, PITCH = ROW_BYTES + 16;
// A stage of latents is eight longer rows, which leaves room for one stage fewer.
constexpr int LATENT_ROW_BYTES = 8 * (LATENT_RANK + LATENT_ROPE), LATENT_PITCH = LATENT_ROW_BYTES + 16;
constexpr int STAGES = FULL ? 5 : 6, STAGE_BYTES = FULL ? 8 * LATENT_PITCH : STAGE_ROWS * PITCH;
// More stages under way would only lengthen the queues that the counter and the activations also stand in.
// Twice as many may be when they are at most half full.
constexpr int IN_FLIGHT = 2;
// A projection takes this many stages' rows at a time, and adds up the warps' sums through shared memory.
constexpr int TILES = 4, SUMS_PITCH = TILES * STAGE_ROWS + 2;
// Latent attention keeps its queries, and two stages' scores in two halves.
constexpr int LATENT_QUERY_ROWS = 16, LATENT_QUERY_PITCH = (LATENT_RANK + LATENT_ROPE) / 2 + 4;
constexpr int SCRATCH_BYTES = 4 * (FULL ? LATENT_QUERY_ROWS * (LATENT_QUERY_PITCH + 4 * 72) : 16 * WARPS * SUMS_PITCH);
// At the last two, the worker's first warp meets the loader: the picks are made, and the loader is done with them.
constexpr int WORKER_BARRIER = 1, LAST_WAIT_BARRIER = 2, ROUTED_BARRIER = 3, PICKS_READ_BARRIER = 4;
constexpr float LOG2_E = 1.44269504f;

// Experts are numbered from this GPU's first.
struct Picks {
  static constexpr int TOKENS = FULL ? 16 : 1;
  float gates[TOKENS][MAX_TOP_K];
  int16_t experts[TOKENS][MAX_TOP_K];
  // This GPU's experts that have a token: as bits, and in a list.
  uint32_t bits[MAX_EXPERTS / 32];
  int16_t read[TOKENS * MAX_TOP_K];
  int count;
};

struct Shared {
  uint8_t stages[STAGES][STAGE_BYTES];
  // A projection's sums and then its panel, or attention's queries and scores.
  uint8_t scratch[SCRATCH_BYTES];
  uint64_t full[STAGES], empty[STAGES];
  float squares[2][WARPS];
  Picks picks;
};

static_assert(sizeof(Shared) <= 227 * 1024);

DEVICE uint32_t pack(bool fp16, float low, float high) { return fp16 ? pack_fp16(low, high) : pack_bf16(low, high); }
DEVICE float low_bf16(uint32_t pair) { return __uint_as_float(pair << 16); }
DEVICE float high_bf16(uint32_t pair) { return __uint_as_float(pair & 0xffff0000); }
DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }

DEVICE float warp_sum(float value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

// Sixteen bytes that move as one.
struct alignas(16) Vector {
  uint32_t words[4];
};

DEVICE Vector load_vector(const void* from, bool wanted) {
  uint4 value = {0, 0, 0, 0};
  if (wanted) value = *static_cast<const uint4*>(from);
  return {{value.x, value.y, value.z, value.w}};
}

// A wait of seconds is a fault, which must not hang the GPU.
template <class Condition> DEVICE void await(Condition met) {
  if (met()) return;
  for (const long long start = clock64(); !met();)
    if (clock64() - start > 8000000000ll) abort_kernel();
}

DEVICE void await_phase(uint64_t& barrier, int parity) {
  await([&] { return phase_ended(shared_address(&barrier), parity); });
}

struct Cursor {
  int place = 0, parity = 0;

  DEVICE void advance() {
    if (++place == STAGES) place = 0, parity ^= 1;
  }
};

// One warp. Each of its first 16 lanes copies a row of the stage.
struct Loader {
  Shared& shared;
  const int row = threadIdx.x % 32;
  Cursor stage, oldest;
  int under_way = 0;

  DEVICE void await_room() const { await_phase(shared.empty[stage.place], stage.parity ^ 1); }

  DEVICE void load_word(int offset, const void* from) const {
    copy_word(shared_address(shared.stages[stage.place] + offset), from, shared_address(&shared.full[stage.place]));
  }

  DEVICE void load(int offset, const uint8_t* from, int bytes) {
    await_room();
    fill(offset, from, bytes);
  }

  DEVICE void fill(int offset, const uint8_t* from, int bytes) {
    if (row >= STAGE_ROWS) bytes = 0;
    const int total = __reduce_add_sync(~0u, bytes);
    const uint32_t full = shared_address(&shared.full[stage.place]);
    if (row == 0) mbarrier_expect(full, total);
    const int most = FULL && total <= STAGE_ROWS * ROW_BYTES / 2 ? 2 * IN_FLIGHT : IN_FLIGHT;
#pragma unroll 1
    for (++under_way; under_way > most; --under_way) {
      await_phase(shared.full[oldest.place], oldest.parity);
      oldest.advance();
    }
    __syncwarp();
    if (bytes) stream_load(shared_address(shared.stages[stage.place] + offset), from, full, bytes);
    stage.advance();
  }
};

struct Worker {
  Shared& shared;
  const Program& program;
  const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
  Cursor stage;
  int index = 0, seen = 0;

  DEVICE void sync() const { named_sync(WORKER_BARRIER, THREADS); }

  DEVICE uint8_t* take_stage() const {
    await_phase(shared.full[stage.place], stage.parity);
    return shared.stages[stage.place];
  }

  DEVICE void release_stage() {
    // Without the fence, the arrival can overtake the warp's reads, and the next copy then changes what they read.
    fence_async_proxy();
    __syncwarp();
    mbarrier_arrive(shared_address(&shared.empty[stage.place]), lane == 0);
    stage.advance();
  }

  DEVICE uint8_t* panel() const { return shared.scratch + program.tokens * WARPS * SUMS_PITCH * 4; }

  DEVICE void record(int event) const {
    if (program.times_ns && threadIdx.x == 0)
      program.times_ns[(blockIdx.x * program.count + index) * 3 + event] = now_ns();
  }

  // Each instruction calls this as late as it can: after it has asked for all that does not depend on the last one.
  DEVICE void await_input() {
    const int after = program.instructions[index].after;
    if (after > seen) {
      if (threadIdx.x == 0) await([&] { return load_acquire(program.counters) >= after; });
      sync();
      if (warp == 0 && after == program.instructions[program.count - 1].after) named_arrive(LAST_WAIT_BARRIER, 64);
      seen = after;
    }
    record(1);
  }

  DEVICE void finish_instruction() const {
    sync();
    if (threadIdx.x == 0 && program.instructions[index].has(SIGNALS)) increment_release(program.counters);
    record(2);
  }
};
