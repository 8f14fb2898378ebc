// Adds the residual and takes the RMS norm. An SM does every token into its own panel, or one token for everybody.
#pragma once
#include "worker.cuh"

// A thread keeps its part of a row in registers.
template <int VECTORS> DEVICE void norm(Worker& worker, const Instruction& op) {
  const int row_vectors = op.columns / 8;
  const auto load_row = [&](Vector (&to)[VECTORS], const void* rows, int first) {
    const Vector* from = static_cast<const Vector*>(rows) + first + threadIdx.x;
#pragma unroll
    for (int i = 0; i < VECTORS; ++i)
      to[i] = load_vector(from + i * THREADS, rows && threadIdx.x + i * THREADS < row_vectors);
  };
  Vector gain[VECTORS], total[VECTORS], residual[VECTORS];
  load_row(gain, op.norm.gain, 0);
  worker.await_input();
  Vector* out = static_cast<Vector*>(op.out ? op.out : worker.panel());
#pragma unroll 1
  for (int token = op.out ? blockIdx.x : 0; token < worker.program.tokens; token += op.out ? op.workers : 1) {
    load_row(total, op.in, token * (FULL ? op.units / 8 : row_vectors));
    load_row(residual, op.norm.residual, token * row_vectors);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < VECTORS * 4; ++i) {
      uint32_t &pair = total[i / 4].words[i % 4], other = residual[i / 4].words[i % 4];
      pair = pack_bf16(low_bf16(pair) + low_bf16(other), high_bf16(pair) + high_bf16(other));
      squares += low_bf16(pair) * low_bf16(pair) + high_bf16(pair) * high_bf16(pair);
    }
    squares = warp_sum(squares);
    float* all = worker.shared.squares[(op.out ? token / op.workers : token) % 2];
    if (worker.lane == 0) all[worker.warp] = squares;
    worker.sync();
    squares = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) squares += all[warp];
    const float scale = rsqrtf(squares * reciprocal(op.columns) + worker.program.epsilon);
    const bool keeps_total = op.norm.total && (op.out || blockIdx.x == op.workers - 1);
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      if (threadIdx.x + i * THREADS >= row_vectors) break;
      Vector result;
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const uint32_t pair = total[i].words[word], gains = gain[i].words[word];
        result.words[word] = pack(op.has(FP16_OUT), low_bf16(pair) * scale * low_bf16(gains),
                                  high_bf16(pair) * scale * high_bf16(gains));
      }
      const int place = token * row_vectors + threadIdx.x + i * THREADS;
      out[place] = result;
      if (keeps_total) static_cast<Vector*>(op.norm.total)[place] = total[i];
    }
  }
}
