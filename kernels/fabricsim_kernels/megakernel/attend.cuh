// RoPE, the cache's new entries, and attention over a paged cache. Pages are loaded before this step's keys exist,
// and the worker writes those into the stage as it writes them into the cache.
#pragma once
#include "worker.cuh"

// A stage has keys in its upper eight rows, and their values in the lower eight.
constexpr int KEY_ROWS = STAGE_ROWS / 2, QUERY_ROWS = 8;

// A unit of work: a tile of query rows of one request that share a key head, over one split of its context.
struct Piece {
  int request, kv_head, first_row, split, group, length, first_key, end_key;

  DEVICE Piece(const Attention& attention, unsigned unit, int stage_keys, int tile_rows = QUERY_ROWS) {
    group = unsigned(attention.heads) / attention.kv_heads;
    const unsigned tiles = ceil_div(attention.new_tokens * group, tile_rows);
    split = unit % attention.splits, unit /= attention.splits;
    first_row = unit % tiles * tile_rows, unit /= tiles;
    kv_head = unit % attention.kv_heads, request = unit / attention.kv_heads;
    length = __ldg(attention.lengths + request);
    const int keys = ceil_div(ceil_div(length, stage_keys), attention.splits) * stage_keys;
    first_key = split * keys, end_key = min(length, first_key + keys);
  }

  // Counted in keys from the start of the cache.
  DEVICE int64_t slot(const Attention& attention, int key) const {
    const int64_t page = __ldg(attention.page_table + request * attention.table_width + key / PAGE_KEYS);
    return (page * attention.kv_heads + kv_head) * PAGE_KEYS + key % PAGE_KEYS;
  }
};

DEVICE void load_cache(Loader& loader, const Instruction& op, const Attention& attention) {
  const int key_bytes = attention.head_size * (op.has(FP8) ? 1 : 2), row_keys = ROW_BYTES / key_bytes;
  const uint8_t* cache = loader.row < KEY_ROWS ? op.attend.keys : op.attend.values;
  for (int unit = blockIdx.x; unit < op.units; unit += op.workers) {
    const Piece piece(attention, unit, KEY_ROWS * row_keys);
    const int own = loader.row % KEY_ROWS * row_keys;
    const auto find = [&](int first) { return first + own < piece.end_key ? piece.slot(attention, first + own) : -1; };
    int64_t next = find(piece.first_key);
    for (int first = piece.first_key; first < piece.end_key; first += KEY_ROWS * row_keys) {
      const int64_t slot = next;
      next = find(first + KEY_ROWS * row_keys);
      loader.load(loader.row * PITCH, cache + slot * key_bytes, slot < 0 ? 0 : ROW_BYTES);
    }
  }
}

// A lane's part of a head: two neighbours in the first half, and the two that RoPE pairs with them.
template <int SIZE> struct HeadPart {
  float values[4];

  DEVICE static HeadPart load(const uint32_t* from) {
    const uint32_t first = from[0], second = from[SIZE / 4];
    return {{low_bf16(first), high_bf16(first), low_bf16(second), high_bf16(second)}};
  }

  DEVICE static HeadPart load(const float* from) {
    const float2 cosines = *reinterpret_cast<const float2*>(from);
    const float2 sines = *reinterpret_cast<const float2*>(from + SIZE / 2);
    return {{cosines.x, cosines.y, sines.x, sines.y}};
  }

  DEVICE HeadPart rotated(const HeadPart& by) const {
    const float *x = values, *r = by.values;
    return {{x[0] * r[0] - x[2] * r[2], x[1] * r[1] - x[3] * r[3],
             x[2] * r[0] + x[0] * r[2], x[3] * r[1] + x[1] * r[3]}};
  }

  template <bool E4M3> DEVICE void store(uint8_t* head, int pair) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float low = values[2 * half], high = values[2 * half + 1];
      if constexpr (E4M3) reinterpret_cast<uint16_t*>(head)[half * SIZE / 4 + pair] = pack_fp8(low, high);
      else reinterpret_cast<uint32_t*>(head)[half * SIZE / 4 + pair] = pack_bf16(low, high);
    }
  }
};

// Sixteen output columns of four columns of a stage, as the operands of two products.
template <bool E4M3> DEVICE void load_values(uint32_t (&v)[2][4], uint32_t from) {
  load_matrices_transposed(v[0], from);
  if constexpr (!E4M3) load_matrices_transposed(v[1], from + 16);
#pragma unroll
  for (int i = 0; E4M3 && i < 4; ++i) {
    // The load transposed pairs of bytes. This parts them into the even and the odd output column.
    const uint32_t parted = __byte_perm(v[0][i], 0, 0x3120);
    v[0][i] = widen_fp8(parted), v[1][i] = widen_fp8(parted >> 16);
  }
}

// The running softmax of lane 4g + t: query row g, and four of the warp's 16 output columns.
// A "column" of a stage is the eight keys at one place in their rows, which one matrix load reads without conflicts.
template <int SIZE, bool E4M3> struct Softmax {
  static constexpr int KEY_BYTES = E4M3 ? SIZE : 2 * SIZE, COLUMNS = ROW_BYTES / KEY_BYTES, KEYS = KEY_ROWS * COLUMNS;
  static constexpr int QUERY_PITCH = SIZE / 2 + 4, SCORE_PITCH = KEYS + 8;
  uint32_t query[SIZE / 16][2];
  float peak = -1e30f, total = 0, sums[2][4] = {};

  // An FP8 matrix load gives a lane four neighbouring values, so its part of the query is ordered likewise.
  DEVICE void load_query(const uint32_t* queries, int lane) {
#pragma unroll
    for (int i = 0; i < SIZE / 8; ++i)
      query[i / 2][i % 2] =
          queries[lane / 4 * QUERY_PITCH + i / 2 * 8 + (E4M3 ? lane % 4 * 2 + i % 2 : lane % 4 + i % 2 * 4)];
  }

  // Each warp scores an eighth of the keys. A row sees the stage's first `visible`.
  DEVICE void score(float* scores, uint32_t stage, int warp, int lane, int visible) const {
    constexpr float SCALE = LOG2_E * (SIZE == 64 ? 0.125f : 0.0883883476f);
#pragma unroll
    for (int turn = 0; turn < COLUMNS / WARPS; ++turn) {
      const int column = turn * WARPS + warp;
      float dots[2][4] = {};
#pragma unroll
      for (int part = 0; part < KEY_BYTES / 64; ++part) {
        uint32_t k[4];
        load_matrices(k, stage + lane % 8 * PITCH + column * KEY_BYTES + part * 64 + lane / 8 * 16);
#pragma unroll
        for (int i = 0; i < (E4M3 ? 4 : 2); ++i) {
          const uint32_t(&q)[2] = query[part * (E4M3 ? 4 : 2) + i];
          if constexpr (E4M3) mma<true>(dots[i % 2], q[0], 0, q[1], 0, widen_fp8(k[i]), widen_fp8(k[i] >> 16));
          else mma<false>(dots[i], q[0], 0, q[1], 0, k[2 * i], k[2 * i + 1]);
        }
      }
      const int key = lane % 4 * 2 * COLUMNS + column;
      *reinterpret_cast<float2*>(scores + lane / 4 * SCORE_PITCH + 8 * column + lane % 4 * 2) = {
          key < visible ? (dots[0][0] + dots[1][0]) * SCALE : -INFINITY,
          key + COLUMNS < visible ? (dots[0][1] + dots[1][1]) * SCALE : -INFINITY};
    }
  }

  // Each warp weighs all values for its own output columns, so the warps have nothing to merge at the end.
  DEVICE void weigh(const float* scores, uint32_t stage, int warp, int lane) {
    float2 own[COLUMNS];
    float highest = peak;
#pragma unroll
    for (int column = 0; column < COLUMNS; ++column) {
      own[column] = *reinterpret_cast<const float2*>(scores + lane / 4 * SCORE_PITCH + 8 * column + lane % 4 * 2);
      highest = fmaxf(highest, fmaxf(own[column].x, own[column].y));
    }
    highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 1));
    highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 2));
    const float decay = fast_exp2(peak - highest);
    peak = highest, total *= decay;
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i / 2][i % 2] *= decay;
    const uint32_t values = stage + (KEY_ROWS + lane % 8) * PITCH + lane / 8 * KEY_BYTES + warp * (E4M3 ? 16 : 32);
#pragma unroll
    for (int first = 0; first < COLUMNS; first += 4) {
      uint32_t shares[4], v[2][4];
      load_values<E4M3>(v, values + first * KEY_BYTES);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float low = fast_exp2(own[first + i].x - peak), high = fast_exp2(own[first + i].y - peak);
        total += low + high;
        shares[i] = pack(E4M3, low, high);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        mma<E4M3>(sums[i % 2], shares[i / 2 * 2], 0, shares[i / 2 * 2 + 1], 0,
                  v[i % 2][i / 2 * 2], v[i % 2][i / 2 * 2 + 1]);
    }
  }

  DEVICE void write(uint32_t* head, float* log_sum, int warp, int lane, bool used, bool fp16) {
    total += __shfl_xor_sync(~0u, total, 1);
    total = fmaxf(total + __shfl_xor_sync(~0u, total, 2), 1e-30f);
    if (!used) return;
    const float scale = reciprocal(total);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (E4M3) head[8 * warp + lane % 4 * 2 + i] = pack(fp16, sums[0][i] * scale, sums[1][i] * scale);
      else head[8 * warp + 4 * i + lane % 4] = pack(fp16, sums[i][0] * scale, sums[i][1] * scale);
    }
    if (warp == 0 && lane % 4 == 0) *log_sum = peak + __log2f(total);
  }
};

template <int SIZE, bool E4M3> DEVICE void attend(Worker& worker, const Instruction& op) {
  using State = Softmax<SIZE, E4M3>;
  using Part = HeadPart<SIZE>;
  const Attention& attention = worker.program.attention;
  const int warp = worker.warp, lane = worker.lane, pair = lane % (SIZE / 4), new_tokens = attention.new_tokens;
  uint32_t* queries = reinterpret_cast<uint32_t*>(worker.shared.scratch);
  float* scores = reinterpret_cast<float*>(queries + QUERY_ROWS * State::QUERY_PITCH);
#pragma unroll 1
  for (int unit = blockIdx.x; unit < op.units; unit += op.workers) {
    const Piece piece(attention, unit, State::KEYS);
    const int rows = new_tokens * piece.group, first_token = piece.request * new_tokens;
    // Warp w prepares query row w, and the key and value of new token w. Spare ones repeat the last.
    const unsigned row = min(piece.first_row + warp, rows - 1), own_row = min(piece.first_row + lane / 4, rows - 1);
    const int query_token = first_token + row / piece.group, key_token = first_token + min(warp, new_tokens - 1);
    const int new_key = piece.length - new_tokens + warp, own_token = own_row / piece.group;
    const bool adds_key = warp < new_tokens && new_key >= piece.first_key && new_key < piece.end_key;
    const int64_t slot = adds_key ? piece.slot(attention, new_key) : 0;
    const Part query_turn = Part::load(attention.rotation + query_token * SIZE + 2 * pair);
    const Part key_turn = Part::load(attention.rotation + key_token * SIZE + 2 * pair);
    const uint32_t* qkv = static_cast<const uint32_t*>(op.in) + pair;
    const int query_head = piece.kv_head * piece.group + row % piece.group;
    const uint32_t* query_at = qkv + (query_token * op.columns + query_head * SIZE) / 2;
    const uint32_t* key_at = qkv + (key_token * op.columns + (attention.heads + piece.kv_head) * SIZE) / 2;
    const int place = (piece.split * worker.program.tokens + first_token + own_token) * attention.heads +
                      piece.kv_head * piece.group + own_row % piece.group;
    if (unit == blockIdx.x) worker.await_input();
    const Part query = Part::load(query_at).rotated(query_turn), key = Part::load(key_at).rotated(key_turn);
    const Part value = Part::load(key_at + attention.kv_heads * SIZE / 2);
    queries[warp * State::QUERY_PITCH + pair] = pack(E4M3, query.values[0], query.values[1]);
    queries[warp * State::QUERY_PITCH + SIZE / 4 + pair] = pack(E4M3, query.values[2], query.values[3]);
    worker.sync();
    State state;
    state.load_query(queries, lane);
#pragma unroll 1
    for (int first = piece.first_key; first < piece.end_key; first += State::KEYS) {
      uint8_t* stage = worker.take_stage();
      if (first + State::KEYS > piece.length - new_tokens) {
        const auto at = [&](int byte) { return stage + byte / ROW_BYTES * PITCH + byte % ROW_BYTES; };
        if (adds_key && new_key >= first && new_key < first + State::KEYS) {
          key.template store<E4M3>(at((new_key - first) * State::KEY_BYTES), pair);
          value.template store<E4M3>(at((new_key - first + State::KEYS) * State::KEY_BYTES), pair);
        }
        // Values past the end may be NaN, which a share of zero would not cancel.
        const int end = (piece.length - first + State::KEYS) * State::KEY_BYTES;
        for (int byte = end + 16 * threadIdx.x; byte < STAGE_ROWS * ROW_BYTES; byte += 16 * THREADS)
          *reinterpret_cast<Vector*>(at(byte)) = {};
        worker.sync();
      }
      float* turn = scores + first / State::KEYS % 2 * QUERY_ROWS * State::SCORE_PITCH;
      state.score(turn, shared_address(stage), warp, lane, piece.length - new_tokens + own_token + 1 - first);
      worker.sync();
      if (warp < SIZE / 16) state.weigh(turn, shared_address(stage), warp, lane);
      worker.release_stage();
    }
    if (adds_key) {
      key.template store<E4M3>(op.attend.keys + slot * State::KEY_BYTES, pair);
      value.template store<E4M3>(op.attend.values + slot * State::KEY_BYTES, pair);
    }
    const bool used = warp < SIZE / 16 && piece.first_row + lane / 4 < rows;
    state.write(static_cast<uint32_t*>(op.out) + place * (SIZE / 2), attention.log_sums + place, warp, lane, used,
                op.has(FP16_OUT));
    if (unit + op.workers < op.units) worker.sync();
  }
}
