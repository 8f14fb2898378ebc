// What the host hands to the kernels. decode.py holds the Python side of these layouts.
#pragma once

#include "hopper.cuh"

using namespace hopper;

constexpr int PAGE_TOKENS = 64, TILE_ROWS = 64, KEY_SIZE = 576, VALUE_SIZE = 512;
constexpr int ROW_VECTORS = VALUE_SIZE / 8;  // a vector is 16 bytes of a result
constexpr float LOWEST = -1e30f;             // a maximum starts finite, so that a wholly masked row gives no NaN
// A row's maximum moves only when a score passes it by this many powers of two, so most pages need no rescaling.
constexpr float HEADROOM = 6;

enum Op { HALT, PARTIAL, REDUCTION };

struct alignas(16) Instruction {
  int op, request;
  int first, last;  // a partial's pages, or a reduction's vectors of the tile
  int target;       // the slot to write, or -1 for the output
  int length;       // of the request, in tokens
  int source, sources;
};

struct Sizes {
  int64_t batch, new_tokens, heads, pages, table_width, slots, workers, depth, load_depth, combines;
};

struct Problem {
  const int* page_table;
  uint4* out;
  const Instruction* programs;  // [workers, depth], each ending in HALT
  const int2* loads;            // [workers, load_depth]: (request, page or -1 for its queries), then (-1, -1)
  const Instruction* combines;  // what the combine kernel runs
  uint4* partials;              // [tiles, slots, tile_rows, ROW_VECTORS], each already divided by its sum
  float* log_sums;              // [tiles, tile_rows, slots], to base 2
  uint32_t* flags;              // [tiles, slots]: the launch that last wrote each slot
  uint32_t* launches;           // [blocks]: launches so far, so that no flag ever needs clearing
  uint64_t* times_ns;           // null, or [workers, depth, tiles]: the block's start, then each instruction's end
  int new_tokens, heads, rows, tile_rows, tiles, slots, table_width, depth, load_depth;
  float scale_log2;

  DEVICE int rows_in(int tile) const { return min(TILE_ROWS, rows - tile * TILE_ROWS); }

  DEVICE uint4* slot_at(int tile, int slot) const {
    return partials + static_cast<size_t>(tile * slots + slot) * tile_rows * ROW_VECTORS;
  }

  DEVICE uint4* result_of(const Instruction& in, int tile) const {
    if (in.target >= 0) return slot_at(tile, in.target);
    return out + (static_cast<size_t>(in.request) * rows + tile * TILE_ROWS) * ROW_VECTORS;
  }

  DEVICE float* log_sums_of(int tile, int row) const { return log_sums + (tile * tile_rows + row) * slots; }
};

// Joins the four lanes that share a row.
template <typename Join>
DEVICE float across_row(float x, Join join) {
  x = join(x, __shfl_xor_sync(~0u, x, 1));
  return join(x, __shfl_xor_sync(~0u, x, 2));
}
