// The order in which an SM goes through a projection's weights, and the loader's side of it.
#pragma once
#include "worker.cuh"

// A warp's part of a stage is 64 bytes of each of four pieces, of which a lane reads 16.
constexpr int PIECES = 4, PIECE_BYTES = ROW_BYTES / PIECES, SCALE_BLOCK = 128;
static_assert(PIECES == TILES);

// Copies are quicker to addresses that are multiples of 64, so only every fourth row of weights is padded.
DEVICE int row_offset(int row, int pitch = ROW_BYTES) { return row / 4 * (4 * ROW_BYTES + 64) + row % 4 * pitch; }

// The block scales of a stage's upper or lower eight rows lie in that padding.
DEVICE int scales_offset(int half) { return row_offset(4 * half + 4) - 64; }

// Up to TILES tiles of units, all in one group: a head, or an expert.
struct Pass {
  int first, end, group;
};

// The loader and the worker must agree on it: passes, then terms, then chunks, then tiles.
// Terms are the experts that a pass sums over.
struct Walk {
  const Instruction& op;
  const Picks& picks;
  int row_bytes, chunks, first_chunk, first, end, tile_units, group_units, terms;
  // A stage takes half a microsecond however empty. So if a row is only one piece, each piece holds another tile.
  bool narrow;

  DEVICE Walk(const Program& program, const Instruction& op, const Picks& picks)
      : op(op), picks(picks), row_bytes(op.columns * (op.has(FP8) ? 1 : 2)), chunks(ceil_div(row_bytes, ROW_BYTES)),
        first_chunk(blockIdx.x % chunks), tile_units(op.has(GATED) ? STAGE_ROWS / 2 : STAGE_ROWS),
        group_units(op.has(BY_HEAD) ? op.units / program.attention.heads : op.units),
        terms(op.has(ALL_EXPERTS) ? picks.count : 1), narrow(FULL && row_bytes <= PIECE_BYTES && !op.has(GATED)) {
    // Only now is it known how many experts there are to share out.
    const int units = op.has(EACH_EXPERT) ? picks.count * op.units : op.units;
    const int share = op.has(EACH_EXPERT) ? ceil_div(units / 8, op.workers) * 8 : op.share;
    first = (op.has(BACKWARDS) ? op.workers - 1 - blockIdx.x : blockIdx.x) * share, end = min(units, first + share);
  }

  // Starting a copy takes as long as moving 2 KB. So whole rows, which lie together in memory, go four at a time.
  DEVICE int copy_rows() const { return chunks == 1 ? 4 : 1; }
  DEVICE int pitch() const { return min(row_bytes, ROW_BYTES); }
  DEVICE int stage_units() const { return narrow ? TILES * tile_units : tile_units; }

  DEVICE Pass pass_from(int unit, int group) const {
    const int full = min(end, unit + TILES * tile_units);
    return {unit, FULL ? min(full, (group + 1) * group_units) : full, group};
  }

  DEVICE Pass first_pass() const {
    return pass_from(first, op.has(BY_HEAD) || op.has(EACH_EXPERT) ? first / group_units : 0);
  }

  DEVICE Pass after(const Pass& pass) const {
    return pass_from(pass.end, FULL ? pass.group + (pass.end == (pass.group + 1) * group_units) : 0);
  }

  DEVICE int expert(const Pass& pass, int term) const {
    return op.has(EACH_EXPERT) ? picks.read[pass.group] : op.has(ALL_EXPERTS) ? picks.read[term] : 0;
  }

  // The pass's first unit within its matrix.
  DEVICE int unit(const Pass& pass) const { return pass.first - (op.has(EACH_EXPERT) ? pass.group * group_units : 0); }

  // SMs start at different columns, so that they do not all ask for the same input at once.
  DEVICE int offset(int chunk) const {
    chunk += first_chunk;
    return (chunk < chunks ? chunk : chunk - chunks) * ROW_BYTES;
  }
};

DEVICE void load_weights(Loader& loader, const Program& program, const Instruction& op) {
  if (op.has(EACH_EXPERT)) named_sync(ROUTED_BARRIER, 64);
  const Walk walk(program, op, loader.shared.picks);
  const int rows = op.has(GATED) ? 2 * op.units : op.units, blocks = op.columns / SCALE_BLOCK, lane = loader.row;
  // What a lane copies. A gated tile is eight gates above their eight ups.
  const int unit = walk.narrow ? 4 * lane : lane & (walk.tile_units - 1);
  const int row = unit + (op.has(GATED) && lane >= walk.tile_units ? op.units : 0);
  const int to = walk.narrow ? row_offset(unit % STAGE_ROWS) + unit / STAGE_ROWS * ROW_BYTES : row_offset(lane);
  const int copy_rows = unit & (walk.copy_rows() - 1) ? 0 : walk.copy_rows();
  // It also copies one of the stage's scales: that of a half of the rows, a pair of warps and a piece.
  const int half = lane / 16, piece = lane % 4;
  const int block = lane % 16 / 4 + (walk.narrow ? 0 : piece * PIECE_BYTES / SCALE_BLOCK);
  const int scaled_row = half * (op.has(GATED) ? op.units : 8) + (walk.narrow ? piece * STAGE_ROWS : 0);
#pragma unroll 1
  for (Pass pass = walk.first_pass(); pass.first < walk.end; pass = walk.after(pass))
#pragma unroll 1
    for (int term = 0; term < walk.terms; ++term) {
      const int expert = walk.expert(pass, term), first = walk.unit(pass), end = first + pass.end - pass.first;
#pragma unroll 1
      for (int chunk = 0; chunk < walk.chunks; ++chunk) {
        const int offset = walk.offset(chunk), bytes = min(ROW_BYTES, walk.row_bytes - offset);
#pragma unroll 1
        for (int tile = first; tile < end; tile += walk.stage_units()) {
          loader.await_room();
          if (op.has(BLOCK_SCALES)) {
            const int scale_row = expert * ceil_div(rows, SCALE_BLOCK) + min(tile + scaled_row, rows - 1) / SCALE_BLOCK;
            loader.load_word(scales_offset(half) + lane % 16 * 4,
                             op.project.scale + scale_row * blocks + min(offset / SCALE_BLOCK + block, blocks - 1));
          }
          loader.fill(to, op.project.weights + int64_t(expert * rows + tile + row) * walk.row_bytes + offset,
                      bytes * max(0, min(copy_rows, end - tile - unit)));
        }
      }
    }
  if (op.has(ALL_EXPERTS)) named_arrive(PICKS_READ_BARRIER, 64);
}
