// A projection of up to 16 tokens. Each SM takes a run of the weights' rows, as they lie in memory, and each warp an
// eighth of their columns. Sums are added in a fixed order, so every run gives the same bits.
#pragma once
#include "worker.cuh"

// A warp's columns of a stage are four pieces of 64 bytes, of which a lane reads 16.
constexpr int PIECES = 4, PIECE_STRIDE = ROW_BYTES / PIECES;

// Copies are quicker to addresses that are multiples of 64, so only every fourth row of weights is padded.
DEVICE int row_offset(int row) { return row * ROW_BYTES + row / 4 * 64; }

// The order of an SM's stages, on which its loader and its worker must agree: passes, then chunks, then tiles.
struct Walk {
  int row_bytes, chunks, first_chunk, first, end, tile_units;

  DEVICE explicit Walk(const Instruction& op)
      : row_bytes(op.columns * (op.has(FP8) ? 1 : 2)), chunks(ceil_div(row_bytes, ROW_BYTES)),
        first_chunk(blockIdx.x % chunks), first(blockIdx.x * op.share),
        end(min(op.units, first + op.share)), tile_units(op.has(GATED) ? STAGE_ROWS / 2 : STAGE_ROWS) {}

  // SMs start at different columns, so that they do not all ask for the same input at once.
  DEVICE int offset(int chunk) const {
    chunk += first_chunk;
    return (chunk < chunks ? chunk : chunk - chunks) * ROW_BYTES;
  }
};

DEVICE void load_weights(Loader& loader, const Instruction& op) {
  const Walk walk(op);
  // A gated tile is eight gates above their eight ups.
  const int unit = loader.row & (walk.tile_units - 1), row = unit + (loader.row < walk.tile_units ? 0 : op.units);
  for (int pass = walk.first; pass < walk.end; pass += TILES * walk.tile_units)
    for (int chunk = 0; chunk < walk.chunks; ++chunk) {
      const int offset = walk.offset(chunk), bytes = min(ROW_BYTES, walk.row_bytes - offset);
#pragma unroll 1
      for (int tile = pass; tile < min(walk.end, pass + TILES * walk.tile_units); tile += walk.tile_units)
        loader.load(row_offset(loader.row), op.project.weights + int64_t(tile + row) * walk.row_bytes + offset,
                    tile + unit < walk.end ? bytes : 0);
    }
}

// A lane's part of the input for one chunk. Lane 4g + t has token g of each octet of tokens.
template <bool E4M3> struct Inputs {
  static constexpr int VECTORS = E4M3 ? 2 : 1;
  Vector parts[OCTETS][PIECES][VECTORS];

  // `column` and `row_bytes` count bytes of weights.
  DEVICE void load(const uint8_t* in, int tokens, int token, int column, int row_bytes) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      const uint8_t* from = in + ((token + 8 * octet) * row_bytes + column) * VECTORS;
#pragma unroll
      for (int i = 0; i < PIECES * VECTORS; ++i) {
        const int piece = i / VECTORS, vector = i % VECTORS;
        const bool inside = token + 8 * octet < tokens && column + piece * PIECE_STRIDE < row_bytes;
        parts[octet][piece][vector] = load_vector(from + piece * PIECE_STRIDE * VECTORS + 16 * vector, inside);
      }
    }
  }

  // The product does not care which columns a lane has, as long as weights and inputs agree.
  DEVICE void multiply(float (&sums)[2][4], int piece, const Vector& upper, const Vector& lower) const {
#pragma unroll
    for (int step = 0; step < 2 * VECTORS; ++step) {
      uint32_t a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Vector& row = i % 2 ? lower : upper;
        a[i] = E4M3 ? widen_fp8(row.words[step] >> 16 * (i / 2)) : row.words[2 * step % 4 + i / 2];
      }
#pragma unroll
      for (int octet = 0; octet < OCTETS; ++octet) {
        const uint32_t* b = parts[octet][piece][step / 2].words + step % 2 * 2;
        // One octet takes turns on both sums, so that a product need not wait for the one before.
        mma<E4M3>(sums[OCTETS == 2 ? octet : step % 2], a[0], a[1], a[2], a[3], b[0], b[1]);
      }
    }
  }
};

// Adds up the warps' sums of one pass, and writes its units.
DEVICE void write_pass(Worker& worker, const Instruction& op, const float (&sums)[TILES][2][4], int row, int first,
                       int units, float scale) {
  const int tokens = worker.program.tokens;
  float* all = reinterpret_cast<float*>(worker.shared.scratch);
#pragma unroll
  for (int i = 0; i < OCTETS * 4; ++i) {
    const int token = i / 4 * 8 + worker.lane % 4 * 2 + i % 2;
    float* to = all + (worker.warp * tokens + token) * SUMS_PITCH + i % 4 / 2 * 8 + row;
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile)
      if (token < tokens)
        to[tile * STAGE_ROWS] = OCTETS == 2 ? sums[tile][i / 4][i % 4] : sums[tile][0][i] + sums[tile][1][i];
  }
  worker.sync();
  const int unit = threadIdx.x % (TILES * STAGE_ROWS);
  if (unit >= units) return;
#pragma unroll 1
  for (int token = threadIdx.x / (TILES * STAGE_ROWS); token < tokens; token += THREADS / (TILES * STAGE_ROWS)) {
    const auto total = [&](int place) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) sum += all[(warp * tokens + token) * SUMS_PITCH + place];
      return sum * scale;
    };
    const int place = op.has(GATED) ? unit / 8 * STAGE_ROWS + unit % 8 : unit;
    float value = total(place);
    if (op.has(GATED)) value *= reciprocal(1 + fast_exp2(-1.44269504f * value)) * total(place + 8);
    static_cast<uint16_t*>(op.out)[token * op.units + first + unit] = pack(op.has(FP16_OUT), value, 0);
  }
}

template <bool E4M3> DEVICE void project(Worker& worker, const Instruction& op) {
  const Walk walk(op);
  const int token = worker.lane / 4, column = worker.warp * 64 + worker.lane % 4 * 16;
  // Eight lanes read at a time, and rows four apart share no bank.
  const int row = token / 2 + token % 2 * 4, pass_units = TILES * walk.tile_units;
  const uint8_t* in = op.in ? static_cast<const uint8_t*>(op.in) : worker.panel();
  const float scale = op.project.scale ? __ldg(op.project.scale) : 1;
  worker.await_input();
  Inputs<E4M3> next;
  next.load(in, worker.program.tokens, token, walk.offset(0) + column, walk.row_bytes);
#pragma unroll 1
  for (int pass = walk.first; pass < walk.end; pass += pass_units) {
    float sums[TILES][2][4] = {};
#pragma unroll 1
    for (int chunk = 0; chunk < walk.chunks; ++chunk) {
      const Inputs<E4M3> inputs = next;
      const int bytes = walk.row_bytes - walk.offset(chunk);
      if (chunk + 1 < walk.chunks || pass + pass_units < walk.end)
        next.load(in, worker.program.tokens, token, walk.offset(chunk + 1) + column, walk.row_bytes);
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        if (pass + tile * walk.tile_units >= walk.end) break;
        // Rows that were not loaded hold anything, but only spoil sums that are never written.
        const uint8_t* from = worker.take_stage() + row_offset(row) + column;
        Vector upper[PIECES], lower[PIECES];
#pragma unroll
        for (int piece = 0; piece < PIECES; ++piece) {
          const bool inside = column + piece * PIECE_STRIDE < bytes;
          upper[piece] = load_vector(from + piece * PIECE_STRIDE, inside);
          lower[piece] = load_vector(from + piece * PIECE_STRIDE + row_offset(8), inside);
        }
        worker.release_stage();
#pragma unroll
        for (int piece = 0; piece < PIECES; ++piece) {
          if (piece == PIECES / 2 && bytes <= ROW_BYTES / 2) break;
          inputs.multiply(sums[tile], piece, upper[piece], lower[piece]);
        }
      }
    }
    if (pass > walk.first) worker.sync();
    write_pass(worker, op, sums, row, pass, min(pass_units, walk.end - pass), scale);
  }
}
