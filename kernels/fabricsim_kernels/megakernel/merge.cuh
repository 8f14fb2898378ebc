// Merges the splits of attention. An SM does all of it into its own panel, or a part for everybody.
#pragma once
#include "worker.cuh"

// A thread reads this many splits of eight values, all at once. `op.share` neighbouring lanes cover all splits.
constexpr int MERGE_SPLITS = 8;

DEVICE void merge(Worker& worker, const Instruction& op) {
  const Attention& attention = worker.program.attention;
  const int vectors = worker.program.tokens * op.columns / 8, rows = worker.program.tokens * attention.heads;
  const int lanes = op.share, lane_bits = __ffs(lanes) - 1, row_bits = __ffs(attention.head_size / 8) - 1;
  const int first_split = (worker.lane & (lanes - 1)) * MERGE_SPLITS;
  Vector* out = static_cast<Vector*>(op.out ? op.out : worker.panel());
  const int first = op.out ? worker.warp * op.workers + blockIdx.x : worker.warp;
  worker.await_input();
#pragma unroll 1
  for (int item = 32 * first; item < vectors * lanes; item += THREADS * (op.out ? op.workers : 1)) {
    const int vector = (item + worker.lane) >> lane_bits;
    Vector parts[MERGE_SPLITS];
    float log_sums[MERGE_SPLITS], peak = -1e30f, total = 0, sums[8] = {};
#pragma unroll
    for (int i = 0; i < MERGE_SPLITS; ++i) {
      const int split = first_split + i;
      const bool inside = vector < vectors && split < attention.splits;
      parts[i] = load_vector(static_cast<const Vector*>(op.in) + split * vectors + vector, inside);
      log_sums[i] = inside ? attention.log_sums[split * rows + (vector >> row_bits)] : -INFINITY;
    }
#pragma unroll
    for (int i = 0; i < MERGE_SPLITS; ++i) peak = fmaxf(peak, log_sums[i]);
#pragma unroll 1
    for (int step = 1; step < lanes; step *= 2) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, step));
#pragma unroll
    for (int i = 0; i < MERGE_SPLITS; ++i) {
      const float share = fast_exp2(log_sums[i] - peak);
      total += share;
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        sums[2 * word] += share * low_bf16(parts[i].words[word]);
        sums[2 * word + 1] += share * high_bf16(parts[i].words[word]);
      }
    }
#pragma unroll 1
    for (int step = 1; step < lanes; step *= 2) {
      total += __shfl_xor_sync(~0u, total, step);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] += __shfl_xor_sync(~0u, sums[i], step);
    }
    const float scale = reciprocal(total);
    Vector result;
#pragma unroll
    for (int word = 0; word < 4; ++word)
      result.words[word] = pack(op.has(FP16_OUT), sums[2 * word] * scale, sums[2 * word + 1] * scale);
    if (vector < vectors && first_split == 0) out[vector] = result;
  }
}
