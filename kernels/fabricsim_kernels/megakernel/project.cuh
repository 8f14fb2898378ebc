// A projection of up to 16 tokens. Each SM takes a run of the weights' rows, as they lie in memory, and each warp an
// eighth of their columns. Sums are added in a fixed order, so every run gives the same bits.
//
// Code that runs for the first time in a launch waits for its instructions to be fetched, and that outlasts a small
// product. The FULL build runs many such, so there all formats share one copy of the loops, which are not unrolled.
#pragma once
#include "walk.cuh"

constexpr int UNROLLED_TILES = FULL ? 1 : TILES;

// A lane's sums of one tile: for each octet of tokens, two tokens of an upper row and of a lower one.
using Sums = float[OCTETS][4];

// A lane's part of a stage.
struct Weights {
  Vector upper[PIECES], lower[PIECES];
  // Of each piece, for the upper row and the lower.
  Vector scales[2];
};

// A lane's part of the input for one chunk. Lane 4g + t has token g of each octet of tokens.
// A vector of FP8 weights meets two vectors of input, and one of BF16 weights only the first.
struct Inputs {
  Vector parts[OCTETS][PIECES][2];

  // `column` counts bytes of weights.
  DEVICE void load(const Walk& walk, const uint8_t* in, int token_bytes, int tokens, int token, int column,
                   bool e4m3) {
#pragma unroll
    for (int i = 0; i < OCTETS * PIECES; ++i) {
      const int own_token = token + i / PIECES * 8, own_column = column + i % PIECES * PIECE_BYTES;
      const uint8_t* from = in + (own_token * token_bytes + (own_column << e4m3));
      const bool inside = own_token < tokens && own_column < walk.row_bytes;
      parts[i / PIECES][i % PIECES][0] = load_vector(from, inside);
      parts[i / PIECES][i % PIECES][1] = load_vector(from + 16, inside && e4m3);
    }
  }

  DEVICE void to_bf16() {
#pragma unroll
    for (int i = 0; i < OCTETS * PIECES; ++i)
      for (uint32_t& pair : parts[i / PIECES][i % PIECES][0].words) pair = fp16_to_bf16(pair);
  }

  // The product does not care which columns a lane has, as long as weights and inputs agree.
  // Each piece starts from zero, since it has its own scales, and so need not wait for the one before.
  // With COUNT tiles in the stage, each piece is one of them, and meets the same input.
  template <bool E4M3, int COUNT> DEVICE void multiply(Sums (&sums)[COUNT], const Weights& weights, int bytes) const {
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      if (piece == PIECES / 2 && COUNT == 1 && bytes <= ROW_BYTES / 2) break;
      // Without scales, two octets are enough to keep products from waiting for each other.
      constexpr bool DIRECT = !FULL && OCTETS == 2;
      Sums dots = {};
#pragma unroll
      for (int step = 0; step < (E4M3 ? 4 : 2); ++step) {
        uint32_t a[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const Vector& row = i % 2 ? weights.lower[piece] : weights.upper[piece];
          a[i] = E4M3 ? widen_fp8(row.words[step] >> 16 * (i / 2)) : row.words[2 * step % 4 + i / 2];
        }
#pragma unroll
        for (int octet = 0; octet < OCTETS; ++octet) {
          const uint32_t* b = parts[octet][COUNT > 1 ? 0 : piece][step / 2].words + step % 2 * 2;
          mma<E4M3>((DIRECT ? sums[0] : dots)[octet], a[0], a[1], a[2], a[3], b[0], b[1]);
        }
      }
#pragma unroll
      for (int i = 0; !DIRECT && i < OCTETS * 4; ++i) {
        const float scale = E4M3 ? __uint_as_float(weights.scales[i % 4 / 2].words[piece]) : 1;
        sums[piece % COUNT][i / 4][i % 4] += dots[i / 4][i % 4] * scale;
      }
    }
  }
};

// A stage of one tile, or of TILES narrow ones. `bytes` are what is left of a row, and `column` is the lane's.
// Rows that were not loaded hold anything, but only spoil sums that are never written.
template <int COUNT>
DEVICE void add_stage(Sums (&sums)[COUNT], Worker& worker, const Instruction& op, const Inputs& inputs, int offset,
                      int column, int bytes, bool e4m3) {
  const uint8_t* stage = worker.take_stage();
  Weights weights;
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece) {
    const uint8_t* from = stage + offset + piece * (COUNT > 1 ? ROW_BYTES : PIECE_BYTES);
    const bool inside = column + (COUNT > 1 ? 0 : piece * PIECE_BYTES) < bytes;
    weights.upper[piece] = load_vector(from, inside);
    weights.lower[piece] = load_vector(from + row_offset(8), inside);
  }
  const uint32_t one = __float_as_uint(1);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    weights.scales[half] = {{one, one, one, one}};
    if (op.has(BLOCK_SCALES))
      weights.scales[half] = load_vector(stage + scales_offset(half) + worker.warp / 2 * 16, true);
  }
  worker.release_stage();
  if (e4m3) inputs.multiply<true>(sums, weights, bytes);
  else inputs.multiply<false>(sums, weights, bytes);
}

// A warp looks it up together. It is zero if the token did not pick that expert.
DEVICE float gate_of(const Worker& worker, int token, int expert) {
  const Picks& picks = worker.shared.picks;
  const int turn = worker.lane % MAX_TOP_K;
  const bool picked = turn < worker.program.routing.top_k && picks.experts[token][turn] == expert;
  return __uint_as_float(__reduce_or_sync(~0u, picked ? __float_as_uint(picks.gates[token][turn]) : 0));
}

// Adds up the warps' sums of one pass, and writes its units.
DEVICE void write_pass(Worker& worker, const Walk& walk, const Sums (&sums)[TILES], int row, const Pass& pass,
                       float scale) {
  const Instruction& op = walk.op;
  const int tokens = worker.program.tokens;
  float* all = reinterpret_cast<float*>(worker.shared.scratch);
#pragma unroll
  for (int i = 0; i < OCTETS * 4; ++i) {
    const int token = i / 4 * 8 + worker.lane % 4 * 2 + i % 2;
    float* to = all + (worker.warp * tokens + token) * SUMS_PITCH + i % 4 / 2 * 8 + row;
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile)
      if (token < tokens) to[tile * STAGE_ROWS] = sums[tile][i / 4][i % 4];
  }
  worker.sync();
  // Two warps take a token.
  const int unit = threadIdx.x % (TILES * STAGE_ROWS), units = pass.end - pass.first;
  if (worker.warp % 2 * 32 >= units) return;
#pragma unroll 1
  for (int token = worker.warp / 2; token < tokens; token += WARPS / 2) {
    const auto total = [&](int place) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) sum += all[(warp * tokens + token) * SUMS_PITCH + place];
      return sum * scale;
    };
    const int place = op.has(GATED) ? unit / 8 * STAGE_ROWS + unit % 8 : unit;
    int at = token * op.units + walk.unit(pass) + unit;
    float value = total(place);
    if (op.has(GATED)) value *= reciprocal(1 + fast_exp2(-LOG2_E * value)) * total(place + 8);
    if (op.has(EACH_EXPERT)) {
      value *= gate_of(worker, token, walk.expert(pass, 0));
      at += pass.group * tokens * op.units;
    }
    if (unit >= units) continue;
    if (op.has(ADDS)) value += low_bf16(static_cast<uint16_t*>(op.out)[at]);
    if (op.has(FLOAT_OUT)) static_cast<float*>(op.out)[at] = value;
    else static_cast<uint16_t*>(op.out)[at] = pack(op.has(FP16_OUT), value, 0);
  }
}

DEVICE void project(Worker& worker, const Instruction& op, bool e4m3) {
  const Walk walk(worker.program, op, worker.shared.picks);
  const int tokens = worker.program.tokens, token = worker.lane / 4, column = worker.warp * 64 + worker.lane % 4 * 16;
  // Eight lanes read at a time, and rows four apart share no bank.
  const int row = token / 2 + token % 2 * 4, offset = row_offset(row, walk.pitch()) + column;
  const uint8_t* in = op.in ? static_cast<const uint8_t*>(op.in) : worker.panel();
  const float scale = !op.has(BLOCK_SCALES) && op.project.scale ? __ldg(op.project.scale) : 1;
  const int head_bytes = 2 * (op.columns + op.has(SKIPS_ROPE) * LATENT_ROPE);
  const int token_bytes = op.has(BY_HEAD) ? worker.program.attention.heads * head_bytes : 2 * op.columns;
  Inputs next;
  const auto load_next = [&](int group, int term, int chunk) {
    const int start = op.has(BY_HEAD) ? group * head_bytes : term * tokens * token_bytes;
    next.load(walk, in + start, token_bytes, tokens, token, walk.offset(chunk) + column, e4m3);
  };
  Pass pass = walk.first_pass();
  worker.await_input();
  load_next(pass.group, 0, 0);
#pragma unroll 1
  while (pass.first < walk.end) {
    const Pass following = walk.after(pass);
    Sums sums[TILES] = {};
#pragma unroll 1
    for (int term = 0; term < walk.terms; ++term)
#pragma unroll 1
      for (int chunk = 0; chunk < walk.chunks; ++chunk) {
        Inputs inputs = next;
        if (op.has(FP16_IN)) inputs.to_bf16();
        const int bytes = walk.row_bytes - walk.offset(chunk), next_term = term + (chunk + 1 == walk.chunks);
        const bool goes_on = next_term < walk.terms;
        if (goes_on || following.first < walk.end)
          load_next(goes_on ? pass.group : following.group, FULL && goes_on ? next_term : 0, chunk + 1);
        if (walk.narrow) {
          add_stage(sums, worker, op, inputs, offset, column, bytes, e4m3);
          continue;
        }
#pragma unroll UNROLLED_TILES
        for (int tile = 0; tile < TILES; ++tile) {
          if (pass.first + tile * walk.tile_units >= pass.end) break;
          // Registers cannot be indexed by a tile that is known only at run time.
          Sums added[1] = {};
          add_stage(FULL ? added : reinterpret_cast<Sums(&)[1]>(sums[tile]), worker, op, inputs, offset, column, bytes,
                    e4m3);
#pragma unroll
          for (int i = 0; FULL && i < TILES * OCTETS * 4; ++i)
            if (i % TILES == tile)
              sums[i % TILES][i / TILES / 4][i / TILES % 4] += added[0][i / TILES / 4][i / TILES % 4];
        }
      }
    if (pass.first > walk.first) worker.sync();
    write_pass(worker, walk, sums, row, pass, scale);
    pass = following;
  }
  if (op.has(ALL_EXPERTS) && worker.warp == 0) named_sync(PICKS_READ_BARRIER, 64);
}
