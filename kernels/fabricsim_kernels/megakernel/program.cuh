// What the host hands to the kernel. It travels as the kernel's argument, so an SM starts without reading a table.
#pragma once
#include <stdint.h>

constexpr int WARPS = 8, THREADS = 32 * WARPS, PAGE_KEYS = 64;
constexpr int LATENT_RANK = 512, LATENT_ROPE = 64, MAX_EXPERTS = 512, MAX_TOP_K = 16;

enum Kind : int16_t { NORM, PROJECT, ATTEND, MERGE, ATTEND_LATENTS, ROUTE };

enum Flag : int16_t {
  SIGNALS = 1,   // Each worker adds one to the counter when it is done.
  FP8 = 2,       // The weights, or the cache.
  FP16_OUT = 4,  // FP8 weights widen to FP16, so their input is FP16 too. All else is BF16.
  GATED = 8,     // The weights are gates and then ups, and the result is their SwiGLU.
  // Only the FULL build knows the rest, which are all of projections.
  BLOCK_SCALES = 16,   // There is a scale for each 128 x 128 weights, and a share is a multiple of 8 rows.
  FP16_IN = 32,        // BF16 weights read an input that was made for FP8 ones.
  FLOAT_OUT = 64,
  BY_HEAD = 128,       // Each head has its own rows of the weights, and its own part of the input.
  SKIPS_ROPE = 256,    // That part is followed by the head's RoPE values.
  EACH_EXPERT = 512,   // For each expert that a token picked, times its gate, into [expert read, token, unit].
  ALL_EXPERTS = 1024,  // The sum over those experts, from such an input.
  ADDS = 2048,         // To what `out` holds.
  BACKWARDS = 4096,    // The last SM takes the first share.
};

struct Instruction {
  // A null `out` or `in` is the panel in shared memory: each worker makes its own copy, and nobody waits for it.
  const void* in;
  void* out;
  union {
    struct { const void *residual, *gain; void* total; } norm;
    struct { const uint8_t* weights; const float* scale; } project;
    struct { uint8_t *keys, *values; } attend;
    struct { uint8_t* cache; const uint32_t* gain; } latent;
    struct { const float* bias; } route;
  };
  Kind kind;
  int16_t flags;
  // SMs 0 to `workers` - 1 run it, once the counter has reached `after`.
  int workers, after;
  // Values in a token's input.
  int columns;
  // Values in a token's output, or pieces of attention; and how many of them a worker takes.
  // For a norm, `units` is the distance between the tokens' inputs.
  int units, share;

  __device__ bool has(Flag flag) const { return (FULL || flag <= GATED) && flags & flag; }
};

// The same in every layer.
struct Attention {
  const float* rotation;
  const int *page_table, *lengths;
  float* log_sums;
  int new_tokens, heads, kv_heads, head_size, table_width, splits;
};

struct Latent {
  // [token, head, head_size + LATENT_ROPE], and [token, query rank + LATENT_RANK + LATENT_ROPE]. Both are BF16 pairs.
  const uint32_t *queries, *latents;
  int head_size;
  float score_scale;
};

// This GPU has `own_experts`, from `first_expert` on.
struct Routing {
  int16_t experts, top_k, groups, top_groups, first_expert, own_experts;
  float gate_scale;
};

struct Program {
  // The counter, and a cache line later the tickets that tell who may clear it. Both are zero between launches.
  unsigned* counters;
  // Null, or [SM, instruction, 3]: when it was reached, when its input was ready, and when it was done.
  uint64_t* times_ns;
  int count, tokens;
  float epsilon;
  int sms;
  Attention attention;
  Latent latent;
  Routing routing;
  Instruction instructions[CAPACITY];
};

static_assert(sizeof(Instruction) == 64 && sizeof(Program) == 128 + 64 * CAPACITY, "program.py packs these");
