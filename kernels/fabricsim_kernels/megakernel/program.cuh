// What the host hands to the kernel. It travels as the kernel's argument, so an SM starts without reading a table.
#pragma once
#include <stdint.h>

constexpr int WARPS = 8, THREADS = 32 * WARPS, PAGE_KEYS = 64;

enum Kind : int16_t { NORM, PROJECT, ATTEND, MERGE };

enum Flag : int16_t {
  SIGNALS = 1,   // Each worker adds one to the counter when it is done.
  FP8 = 2,       // The weights, or the cache.
  FP16_OUT = 4,  // FP8 weights widen to FP16, so their input is FP16 too. All else is BF16.
  GATED = 8,     // The weights are gates and then ups, and the result is their SwiGLU.
};

struct Instruction {
  // A null `out` or `in` is the panel in shared memory: each worker makes its own copy, and nobody waits for it.
  const void* in;
  void* out;
  union {
    struct { const void *residual, *gain; void* total; } norm;
    struct { const uint8_t* weights; const float* scale; } project;
    struct { uint8_t *keys, *values; } attend;
  };
  Kind kind;
  int16_t flags;
  // SMs 0 to `workers` - 1 run it, once the counter has reached `after`.
  int workers, after;
  // Values in a token's input.
  int columns;
  // Values in a token's output, or pieces of attention; and how many of them a worker takes.
  int units, share;

  __device__ bool has(Flag flag) const { return flags & flag; }
};

// The same in every layer.
struct Attention {
  const float* rotation;
  const int *page_table, *lengths;
  float* log_sums;
  int new_tokens, heads, kv_heads, head_size, table_width, splits;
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
  Instruction instructions[CAPACITY];
};

static_assert(sizeof(Instruction) == 64 && sizeof(Program) == 88 + 64 * CAPACITY, "program.py packs these");
