// The order in which an SM goes through a projection's weights, and the loader's side of it.
#pragma once
#include "worker.cuh"

constexpr int SCALE_BLOCK = 128;

// Copies are quicker to addresses that are multiples of 64, so only every fourth row of weights is padded.
DEVICE int row_offset(int row) { return row * ROW_BYTES + row / 4 * 64; }

// The block scales of a stage's upper or lower eight rows lie in that padding.
DEVICE int scales_offset(int half) { return row_offset(4 * half + 4) - 64; }

// The loader and the worker must agree on it: passes, then terms, then chunks, then tiles.
// A pass stays within a group of units, which is a head or an expert. Its terms are the experts that it sums over.
struct Walk {
  const Instruction& op;
  const Picks& picks;
  int row_bytes, chunks, first_chunk, first, end, tile_units, group_units, terms;

  DEVICE Walk(const Program& program, const Instruction& op, const Picks& picks)
      : op(op), picks(picks), row_bytes(op.columns * (op.has(FP8) ? 1 : 2)), chunks(ceil_div(row_bytes, ROW_BYTES)),
        first_chunk(blockIdx.x % chunks), tile_units(op.has(GATED) ? STAGE_ROWS / 2 : STAGE_ROWS),
        group_units(op.has(BY_HEAD) ? op.units / program.attention.heads : op.units),
        terms(op.has(ALL_EXPERTS) ? picks.count : 1) {
    // Only now is it known how many experts there are to share out.
    const int units = op.has(EACH_EXPERT) ? picks.count * op.units : op.units;
    const int share = op.has(EACH_EXPERT) ? ceil_div(units / tile_units, op.workers) * tile_units : op.share;
    first = (op.has(BACKWARDS) ? op.workers - 1 - blockIdx.x : blockIdx.x) * share, end = min(units, first + share);
  }

  DEVICE int group(int pass) const { return op.has(BY_HEAD) || op.has(EACH_EXPERT) ? pass / group_units : 0; }

  DEVICE int pass_end(int pass) const {
    const int full = min(end, pass + TILES * tile_units);
    return FULL ? min(full, (group(pass) + 1) * group_units) : full;
  }

  DEVICE int expert(int pass, int term) const {
    return op.has(EACH_EXPERT) ? picks.read[group(pass)] : op.has(ALL_EXPERTS) ? picks.read[term] : 0;
  }

  // The pass's first unit within its matrix.
  DEVICE int unit(int pass) const { return op.has(EACH_EXPERT) ? pass % group_units : pass; }

  // SMs start at different columns, so that they do not all ask for the same input at once.
  DEVICE int offset(int chunk) const {
    chunk += first_chunk;
    return (chunk < chunks ? chunk : chunk - chunks) * ROW_BYTES;
  }
};

DEVICE void load_weights(Loader& loader, const Program& program, const Instruction& op) {
  if (op.has(EACH_EXPERT)) named_sync(ROUTED_BARRIER, 64);
  const Walk walk(program, op, loader.shared.picks);
  // A gated tile is eight gates above their eight ups.
  const int unit = loader.row & (walk.tile_units - 1), row = unit + (loader.row < walk.tile_units ? 0 : op.units);
  const int rows = op.has(GATED) ? 2 * op.units : op.units, blocks = op.columns / SCALE_BLOCK;
  // Each lane also copies one of a stage's 2 x 16 scales, to where a warp finds its four together.
  const int half = loader.row / 16, block = loader.row % 16, half_row = half * (op.has(GATED) ? op.units : 8);
#pragma unroll 1
  for (int pass = walk.first; pass < walk.end; pass = walk.pass_end(pass))
#pragma unroll 1
    for (int term = 0; term < walk.terms; ++term) {
      const int expert = walk.expert(pass, term), first = walk.unit(pass), end = first + walk.pass_end(pass) - pass;
      for (int chunk = 0; chunk < walk.chunks; ++chunk) {
        const int offset = walk.offset(chunk), bytes = min(ROW_BYTES, walk.row_bytes - offset);
#pragma unroll 1
        for (int tile = first; tile < end; tile += walk.tile_units) {
          loader.await_room();
          if (op.has(BLOCK_SCALES)) {
            const int scale_row = expert * ceil_div(rows, SCALE_BLOCK) + min(tile + half_row, rows - 1) / SCALE_BLOCK;
            loader.load_word(scales_offset(half) + block % 4 * 16 + block / 4 * 4,
                             op.project.scale + scale_row * blocks + min(offset / SCALE_BLOCK + block, blocks - 1));
          }
          loader.fill(row_offset(loader.row),
                      op.project.weights + int64_t(expert * rows + tile + row) * walk.row_bytes + offset,
                      tile + unit < end ? bytes : 0);
        }
      }
    }
  if (op.has(ALL_EXPERTS)) named_arrive(PICKS_READ_BARRIER, 64);
}
