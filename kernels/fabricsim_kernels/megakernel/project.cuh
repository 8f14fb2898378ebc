// A projection of up to 16 tokens. Each SM takes a run of the weights' rows, as they lie in memory, and each warp an
// eighth of their columns. Sums are added in a fixed order, so every run gives the same bits.
#pragma once
#include "walk.cuh"

// A warp's columns of a stage are four pieces of 64 bytes, of which a lane reads 16.
constexpr int PIECES = 4, PIECE_STRIDE = ROW_BYTES / PIECES;

// A lane's part of the input for one chunk. Lane 4g + t has token g of each octet of tokens.
template <bool E4M3> struct Inputs {
  static constexpr int VECTORS = E4M3 ? 2 : 1;
  Vector parts[OCTETS][PIECES][VECTORS];

  // `column` and `row_bytes` count bytes of weights.
  DEVICE void load(const uint8_t* in, int token_bytes, int tokens, int token, int column, int row_bytes) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      const uint8_t* from = in + (token + 8 * octet) * token_bytes + column * VECTORS;
#pragma unroll
      for (int i = 0; i < PIECES * VECTORS; ++i) {
        const int piece = i / VECTORS, vector = i % VECTORS;
        const bool inside = token + 8 * octet < tokens && column + piece * PIECE_STRIDE < row_bytes;
        parts[octet][piece][vector] = load_vector(from + piece * PIECE_STRIDE * VECTORS + 16 * vector, inside);
      }
    }
  }

  DEVICE void to_bf16() {
#pragma unroll
    for (int i = 0; i < OCTETS * PIECES; ++i)
      for (uint32_t& pair : parts[i / PIECES][i % PIECES][0].words) pair = fp16_to_bf16(pair);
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

// Zero if the token did not pick that expert.
DEVICE float gate_of(const Worker& worker, int token, int expert) {
  const Picks& picks = worker.shared.picks;
  float gate = 0;
#pragma unroll
  for (int turn = 0; turn < MAX_TOP_K; ++turn)
    if (turn < worker.program.routing.top_k && picks.experts[token][turn] == expert) gate = picks.gates[token][turn];
  return gate;
}

// Adds up the warps' sums of one pass, and writes its units.
DEVICE void write_pass(Worker& worker, const Walk& walk, const float (&sums)[TILES][2][4], int row, int pass,
                       int units, float scale) {
  const Instruction& op = walk.op;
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
    if (op.has(GATED)) value *= reciprocal(1 + fast_exp2(-LOG2_E * value)) * total(place + 8);
    int at = token * op.units + walk.unit(pass) + unit;
    if (op.has(EACH_EXPERT)) {
      value *= gate_of(worker, token, walk.expert(pass, 0));
      at += walk.group(pass) * tokens * op.units;
    }
    if (op.has(ADDS)) value += low_bf16(static_cast<uint16_t*>(op.out)[at]);
    if (op.has(FLOAT_OUT)) static_cast<float*>(op.out)[at] = value;
    else static_cast<uint16_t*>(op.out)[at] = pack(op.has(FP16_OUT), value, 0);
  }
}

// A block's products start from zero, since the next block has other scales.
DEVICE void multiply_block(const Inputs<true>& inputs, float (&sums)[2][4], int piece, const Vector& upper,
                           const Vector& lower, const Vector (&scales)[2]) {
  float block[2][4] = {};
  inputs.multiply(block, piece, upper, lower);
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i / 4][i % 4] += block[i / 4][i % 4] * __uint_as_float(scales[i % 4 / 2].words[piece]);
}

template <bool E4M3, bool IN_BLOCKS = false> DEVICE void project(Worker& worker, const Instruction& op) {
  const Walk walk(worker.program, op, worker.shared.picks);
  const int tokens = worker.program.tokens, token = worker.lane / 4, column = worker.warp * 64 + worker.lane % 4 * 16;
  // Eight lanes read at a time, and rows four apart share no bank.
  const int row = token / 2 + token % 2 * 4;
  const uint8_t* in = op.in ? static_cast<const uint8_t*>(op.in) : worker.panel();
  const float scale = !IN_BLOCKS && op.project.scale ? __ldg(op.project.scale) : 1;
  const int head_bytes = 2 * (op.columns + op.has(SKIPS_ROPE) * LATENT_ROPE);
  const int token_bytes = op.has(BY_HEAD) ? worker.program.attention.heads * head_bytes : 2 * op.columns;
  Inputs<E4M3> next;
  const auto load_next = [&](int pass, int term, int chunk) {
    const int start = op.has(BY_HEAD) ? walk.group(pass) * head_bytes : term * tokens * token_bytes;
    next.load(in + start, token_bytes, tokens, token, walk.offset(chunk) + column, walk.row_bytes);
  };
  worker.await_input();
  load_next(walk.first, 0, 0);
#pragma unroll 1
  for (int pass = walk.first, pass_end; pass < walk.end; pass = pass_end) {
    pass_end = walk.pass_end(pass);
    float sums[TILES][2][4] = {};
#pragma unroll 1
    for (int term = 0; term < walk.terms; ++term)
#pragma unroll 1
      for (int chunk = 0; chunk < walk.chunks; ++chunk) {
        Inputs<E4M3> inputs = next;
        if (!E4M3 && op.has(FP16_IN)) inputs.to_bf16();
        const int bytes = walk.row_bytes - walk.offset(chunk), next_term = term + (chunk + 1 == walk.chunks);
        const bool goes_on = next_term < walk.terms;
        if (goes_on || pass_end < walk.end) load_next(goes_on ? pass : pass_end, FULL && goes_on ? next_term : 0, chunk + 1);
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile) {
          if (pass + tile * walk.tile_units >= pass_end) break;
          // Rows that were not loaded hold anything, but only spoil sums that are never written.
          const uint8_t *stage = worker.take_stage(), *from = stage + row_offset(row) + column;
          Vector upper[PIECES], lower[PIECES], scales[2];
#pragma unroll
          for (int piece = 0; piece < PIECES; ++piece) {
            const bool inside = column + piece * PIECE_STRIDE < bytes;
            upper[piece] = load_vector(from + piece * PIECE_STRIDE, inside);
            lower[piece] = load_vector(from + piece * PIECE_STRIDE + row_offset(8), inside);
          }
#pragma unroll
          for (int half = 0; half < 2; ++half)
            scales[half] = load_vector(stage + scales_offset(half) + worker.warp / 2 * 16, IN_BLOCKS);
          worker.release_stage();
#pragma unroll
          for (int piece = 0; piece < PIECES; ++piece) {
            if (piece == PIECES / 2 && bytes <= ROW_BYTES / 2) break;
            if constexpr (IN_BLOCKS) multiply_block(inputs, sums[tile], piece, upper[piece], lower[piece], scales);
            else inputs.multiply(sums[tile], piece, upper[piece], lower[piece]);
          }
        }
      }
    if (pass > walk.first) worker.sync();
    write_pass(worker, walk, sums, row, pass, pass_end - pass, scale);
  }
  if (op.has(ALL_EXPERTS) && worker.warp == 0) named_sync(PICKS_READ_BARRIER, 64);
}
