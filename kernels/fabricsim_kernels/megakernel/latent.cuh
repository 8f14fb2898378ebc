// MLA over a paged cache of latents, with absorbed queries. It also norms and rotates the new entries, and as in
// attend.cuh writes them into the stage as well as the cache.
#pragma once
#include "attend.cuh"

// A stage is eight rows of four BF16 entries, or of eight FP8 ones.
template <bool E4M3> constexpr int ENTRY_BYTES = (E4M3 ? 1 : 2) * (LATENT_RANK + LATENT_ROPE);

DEVICE void load_latents(Loader& loader, const Instruction& op, const Attention& attention) {
  const int entry_bytes = op.has(FP8) ? ENTRY_BYTES<true> : ENTRY_BYTES<false>, row_keys = op.has(FP8) ? 8 : 4;
  for (int unit = blockIdx.x; unit < op.units; unit += op.workers) {
    const Piece piece(attention, unit, KEY_ROWS * row_keys, LATENT_QUERY_ROWS);
    const int own = loader.row < KEY_ROWS ? loader.row * row_keys : 1 << 30;
    const auto find = [&](int first) { return own < piece.end_key - first ? piece.slot(attention, first + own) : -1; };
    int64_t next = find(piece.first_key);
    for (int first = piece.first_key; first < piece.end_key; first += KEY_ROWS * row_keys) {
      const int64_t slot = next;
      next = find(first + KEY_ROWS * row_keys);
      loader.load(loader.row * LATENT_PITCH, op.latent.cache + slot * entry_bytes, slot < 0 ? 0 : LATENT_ROW_BYTES);
    }
  }
}

// A warp's new entry of the cache. A lane has every 32nd pair of the latent.
struct Entry {
  static constexpr int PAIRS = LATENT_RANK / 64;
  uint32_t pairs[PAIRS];
  HeadPart<LATENT_ROPE> position;

  DEVICE void norm(const uint32_t (&gains)[PAIRS], float epsilon) {
    float squares = 0;
#pragma unroll
    for (uint32_t pair : pairs) squares += low_bf16(pair) * low_bf16(pair) + high_bf16(pair) * high_bf16(pair);
    const float scale = rsqrtf(warp_sum(squares) / LATENT_RANK + epsilon);
#pragma unroll
    for (int i = 0; i < PAIRS; ++i)
      pairs[i] = pack_bf16(low_bf16(pairs[i]) * scale * low_bf16(gains[i]),
                           high_bf16(pairs[i]) * scale * high_bf16(gains[i]));
  }

  template <bool E4M3> DEVICE void store(uint8_t* to, int lane) const {
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) {
      if constexpr (E4M3)
        reinterpret_cast<uint16_t*>(to)[32 * i + lane] = pack_fp8(low_bf16(pairs[i]), high_bf16(pairs[i]));
      else reinterpret_cast<uint32_t*>(to)[32 * i + lane] = pairs[i];
    }
    position.store<E4M3>(to + LATENT_RANK * (E4M3 ? 1 : 2), lane % 16);
  }
};

// The running softmax of lane 4g + t: query rows g and g + 8, and 16 of the warp's 64 output columns.
// Two warps share each column of keys, half of the depth each, since all of the queries would not fit in registers.
template <bool E4M3> struct LatentSoftmax {
  static constexpr int BYTES = ENTRY_BYTES<E4M3>, COLUMNS = LATENT_ROW_BYTES / BYTES, KEYS = KEY_ROWS * COLUMNS;
  // A part is 64 bytes of a key. An FP8 key has nine, so its second half has one fewer.
  static constexpr int PARTS = E4M3 ? 5 : 9, PART_STEPS = E4M3 ? 4 : 2;
  static constexpr int SCORE_PITCH = KEYS + 8, HALF_SCORES = LATENT_QUERY_ROWS * SCORE_PITCH;
  uint32_t query[PARTS * PART_STEPS][4];
  float peaks[2] = {-1e30f, -1e30f}, totals[2] = {}, sums[8][4] = {};

  DEVICE static bool has_part(int warp, int part) { return !E4M3 || part < PARTS - 1 || warp % 2 == 0; }

  DEVICE void load_query(const uint32_t* queries, int warp, int lane) {
    queries += lane / 4 * LATENT_QUERY_PITCH + warp % 2 * PARTS * PART_STEPS * 8 + lane % 4 * (E4M3 ? 2 : 1);
#pragma unroll
    for (int i = 0; i < PARTS * PART_STEPS * 4; ++i)
      query[i / 4][i % 4] = queries[i % 2 * 8 * LATENT_QUERY_PITCH + i / 4 * 8 + i % 4 / 2 * (E4M3 ? 1 : 4)];
  }

  DEVICE void score(float* scores, uint32_t stage, int warp, int lane) const {
#pragma unroll 1
    for (int column = warp / 2; column < COLUMNS; column += WARPS / 2) {
      const uint32_t keys = stage + lane % 8 * LATENT_PITCH + column * BYTES + warp % 2 * PARTS * 64 + lane / 8 * 16;
      float dots[2][4] = {};
#pragma unroll
      for (int part = 0; part < PARTS; ++part) {
        if (!has_part(warp, part)) break;
        uint32_t k[4];
        load_matrices(k, keys + part * 64);
#pragma unroll
        for (int i = 0; i < PART_STEPS; ++i) {
          const uint32_t(&q)[4] = query[part * PART_STEPS + i];
          if constexpr (E4M3) mma<true>(dots[i % 2], q[0], q[1], q[2], q[3], widen_fp8(k[i]), widen_fp8(k[i] >> 16));
          else mma<false>(dots[i], q[0], q[1], q[2], q[3], k[2 * i], k[2 * i + 1]);
        }
      }
      float* to = scores + warp % 2 * HALF_SCORES + lane / 4 * SCORE_PITCH + 8 * column + lane % 4 * 2;
#pragma unroll
      for (int row = 0; row < 2; ++row)
        *reinterpret_cast<float2*>(to + row * 8 * SCORE_PITCH) = {dots[0][2 * row] + dots[1][2 * row],
                                                                  dots[0][2 * row + 1] + dots[1][2 * row + 1]};
    }
  }

  // A row's shares of the stage's keys, of which it sees the first `visible`.
  DEVICE void share(uint32_t (&shares)[COLUMNS], int row, const float* scores, int lane, int visible, float scale) {
    scores += (lane / 4 + 8 * row) * SCORE_PITCH + lane % 4 * 2;
    float2 own[COLUMNS];
    float highest = peaks[row];
#pragma unroll
    for (int column = 0; column < COLUMNS; ++column) {
      const float2 first = *reinterpret_cast<const float2*>(scores + 8 * column);
      const float2 second = *reinterpret_cast<const float2*>(scores + HALF_SCORES + 8 * column);
      const int key = lane % 4 * 2 * COLUMNS + column;
      own[column] = {key < visible ? (first.x + second.x) * scale : -INFINITY,
                     key + COLUMNS < visible ? (first.y + second.y) * scale : -INFINITY};
      highest = fmaxf(highest, fmaxf(own[column].x, own[column].y));
    }
    highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 1));
    highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 2));
    const float decay = fast_exp2(peaks[row] - highest);
    peaks[row] = highest, totals[row] *= decay;
#pragma unroll
    for (int i = 0; i < 16; ++i) sums[i / 2][2 * row + i % 2] *= decay;
#pragma unroll
    for (int column = 0; column < COLUMNS; ++column) {
      const float low = fast_exp2(own[column].x - highest), high = fast_exp2(own[column].y - highest);
      totals[row] += low + high;
      shares[column] = pack(E4M3, low, high);
    }
  }

  DEVICE void weigh(const uint32_t (&shares)[2][COLUMNS], uint32_t stage, int warp, int lane) {
    const uint32_t values = stage + lane % 8 * LATENT_PITCH + lane / 8 * BYTES + warp * (E4M3 ? 64 : 128);
#pragma unroll
    for (int first = 0; first < COLUMNS; first += 4)
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        uint32_t v[2][4];
        load_values<E4M3>(v, values + first * BYTES + pair * (E4M3 ? 16 : 32));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int column = first + i / 2 * 2;
          mma<E4M3>(sums[2 * pair + i % 2], shares[0][column], shares[1][column], shares[0][column + 1],
                    shares[1][column + 1], v[i % 2][i / 2 * 2], v[i % 2][i / 2 * 2 + 1]);
        }
      }
  }

  DEVICE void write(int row, uint32_t* head, float* log_sum, int warp, int lane, bool used) const {
    float total = totals[row] + __shfl_xor_sync(~0u, totals[row], 1);
    total = fmaxf(total + __shfl_xor_sync(~0u, total, 2), 1e-30f);
    if (!used) return;
    const float scale = reciprocal(total);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if constexpr (E4M3)
        head[32 * warp + i / 2 * 8 + lane % 4 * 2 + i % 2] =
            pack_bf16(sums[i / 2 * 2][2 * row + i % 2] * scale, sums[i / 2 * 2 + 1][2 * row + i % 2] * scale);
      else head[32 * warp + 4 * i + lane % 4] = pack_bf16(sums[i][2 * row] * scale, sums[i][2 * row + 1] * scale);
    }
    if (warp == 0 && lane % 4 == 0) *log_sum = peaks[row] + __log2f(total);
  }
};

// Warp w copies query rows w and w + 8. `rows` are theirs among the heads of all tokens.
template <bool E4M3>
DEVICE void stage_queries(uint32_t* queries, const Instruction& op, const Latent& latent, const int (&rows)[2],
                          const HeadPart<LATENT_ROPE>& turn, int warp, int lane) {
  constexpr int VECTORS = LATENT_RANK / 8;
  Vector absorbed[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    absorbed[i] = load_vector(static_cast<const Vector*>(op.in) + rows[i / 2] * VECTORS + i % 2 * 32 + lane, true);
  const int row = lane < 16 ? rows[0] : rows[1];
  const uint32_t* from = latent.queries + (row * (latent.head_size + LATENT_ROPE) + latent.head_size) / 2 + lane % 16;
  const HeadPart<LATENT_ROPE> position = HeadPart<LATENT_ROPE>::load(from).rotated(turn);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (E4M3)
      for (uint32_t& pair : absorbed[i].words) pair = pack_fp16(low_bf16(pair), high_bf16(pair));
    reinterpret_cast<Vector*>(queries + (warp + i / 2 * 8) * LATENT_QUERY_PITCH)[i % 2 * 32 + lane] = absorbed[i];
  }
  uint32_t* to = queries + (warp + lane / 16 * 8) * LATENT_QUERY_PITCH + LATENT_RANK / 2 + lane % 16;
  to[0] = pack(E4M3, position.values[0], position.values[1]);
  to[LATENT_ROPE / 4] = pack(E4M3, position.values[2], position.values[3]);
}

template <bool E4M3> DEVICE void attend_latents(Worker& worker, const Instruction& op) {
  using State = LatentSoftmax<E4M3>;
  using Part = HeadPart<LATENT_ROPE>;
  const Attention& attention = worker.program.attention;
  const Latent& latent = worker.program.latent;
  const int warp = worker.warp, lane = worker.lane, new_tokens = attention.new_tokens, heads = attention.heads;
  uint32_t* queries = reinterpret_cast<uint32_t*>(worker.shared.scratch);
  float* scores = reinterpret_cast<float*>(queries + LATENT_QUERY_ROWS * LATENT_QUERY_PITCH);
#pragma unroll 1
  for (int unit = blockIdx.x; unit < op.units; unit += op.workers) {
    const Piece piece(attention, unit, State::KEYS, LATENT_QUERY_ROWS);
    const int rows = new_tokens * heads, past = piece.length - new_tokens, new_key = past + warp;
    // Spare rows repeat the last.
    const auto row_of = [&](int row) { return min(piece.first_row + row, rows - 1); };
    const int staged[2] = {piece.request * rows + row_of(warp), piece.request * rows + row_of(warp + 8)};
    const int visible[2] = {past + row_of(lane / 4) / heads + 1, past + row_of(lane / 4 + 8) / heads + 1};
    const int query_token = (lane < 16 ? staged[0] : staged[1]) / heads;
    const Part query_turn = Part::load(attention.rotation + query_token * LATENT_ROPE + lane % 16 * 2);
    const bool adds_key = warp < new_tokens && new_key >= piece.first_key && new_key < piece.end_key;
    Entry entry = {};
    int64_t slot = 0;
    // An SM that took part in the last instruction has seen the latents, and can make its entry before it waits.
    if (blockIdx.x >= worker.program.instructions[worker.index - 1].workers) worker.await_input();
    if (adds_key) {
      const int token = piece.request * new_tokens + warp;
      const uint32_t* from = latent.latents + (token * op.columns + op.columns - LATENT_RANK - LATENT_ROPE) / 2;
      uint32_t gains[Entry::PAIRS];
      slot = piece.slot(attention, new_key);
#pragma unroll
      for (int i = 0; i < Entry::PAIRS; ++i)
        entry.pairs[i] = from[32 * i + lane], gains[i] = __ldg(op.latent.gain + 32 * i + lane);
      const Part turn = Part::load(attention.rotation + token * LATENT_ROPE + lane % 16 * 2);
      entry.position = Part::load(from + LATENT_RANK / 2 + lane % 16).rotated(turn);
      entry.norm(gains, worker.program.epsilon);
    }
    if (unit == blockIdx.x) worker.await_input();
    stage_queries<E4M3>(queries, op, latent, staged, query_turn, warp, lane);
    worker.sync();
    State state;
    state.load_query(queries, warp, lane);
#pragma unroll 1
    for (int first = piece.first_key; first < piece.end_key; first += State::KEYS) {
      uint8_t* stage = worker.take_stage();
      if (first + State::KEYS > past) {
        const auto at = [&](int byte) { return stage + byte + byte / LATENT_ROW_BYTES * 16; };
        if (adds_key && new_key >= first && new_key < first + State::KEYS)
          entry.store<E4M3>(at((new_key - first) * State::BYTES), lane);
        // Entries past the end may be NaN, which a share of zero would not cancel.
        const int end = (piece.length - first) * State::BYTES;
        for (int byte = end + 16 * threadIdx.x; byte < KEY_ROWS * LATENT_ROW_BYTES; byte += 16 * THREADS)
          *reinterpret_cast<Vector*>(at(byte)) = {};
        worker.sync();
      }
      float* turn = scores + first / State::KEYS % 2 * 2 * State::HALF_SCORES;
      state.score(turn, shared_address(stage), warp, lane);
      worker.sync();
      uint32_t shares[2][State::COLUMNS];
#pragma unroll
      for (int row = 0; row < 2; ++row)
        state.share(shares[row], row, turn, lane, visible[row] - first, latent.score_scale * LOG2_E);
      state.weigh(shares, shared_address(stage), warp, lane);
      worker.release_stage();
    }
    if (adds_key) entry.store<E4M3>(op.latent.cache + slot * State::BYTES, lane);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int own = piece.first_row + lane / 4 + 8 * row;
      const int place = piece.split * worker.program.tokens * heads + piece.request * rows + own;
      state.write(row, static_cast<uint32_t*>(op.out) + place * (LATENT_RANK / 2), attention.log_sums + place, warp,
                  lane, own < rows);
    }
    if (unit + op.workers < op.units) worker.sync();
  }
}
