// The online softmax of prefill attention, in powers of two, for BF16 and for FP8 weights.
//
// A thread holds parts of two rows: element i of an accumulator is in row i / 2 % 2, its `half`. For each block of keys
// the kernel calls scale_block, correct (for the block before), raise_peaks, exponentiate and pack. A tile's last value
// product runs in the next tile's first step, between end_rows and normalize.
#pragma once
#include <float.h>

#include "hopper.cuh"

using Scores = float[BLOCK_KEYS / 2];

// FP8 only. Key i has scale i % 8, so that a thread meets just two.
struct __align__(16) BlockScales {
  float2 keys[4];
  float values;
};

// A finite floor keeps a row that has seen only masked keys free of NaN.
constexpr float NO_PEAK = -1e30f;

// The largest of a thread's scores on even keys, and on odd ones.
DEVICE float2 largest(const Scores& scores, int half) {
  float2 top = {scores[half * 2], scores[half * 2 + 1]};
#pragma unroll
  for (int i = 4 + half * 2; i < BLOCK_KEYS / 2; i += 4) top = {fmaxf(top.x, scores[i]), fmaxf(top.y, scores[i + 1])};
  return top;
}

DEVICE float row_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

struct Bf16Softmax {
  static constexpr int V_COLUMNS = HEAD_V;
  using Out = float[V_COLUMNS / 2];
  using Weights = uint32_t[BLOCK_KEYS / 16][4];
  float scale, peak[2], sum[2], correction[2], factor[2];

  DEVICE void scale_row(int, float scale_log2) { scale = scale_log2; }
  DEVICE void scale_block(const BlockScales&) {}

  DEVICE void correct(Out& out) {
#pragma unroll
    for (int i = 0; i < HEAD_V / 2; ++i) out[i] *= correction[i / 2 % 2];
  }

  template <bool FIRST> DEVICE void raise_peaks(const Scores& scores) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2 own = largest(scores, half);
      const float top = fmaxf(row_max(fmaxf(own.x, own.y)) * scale, FIRST ? NO_PEAK : peak[half]);
      correction[half] = FIRST ? 1 : hopper::fast_exp2(peak[half] - top);
      peak[half] = top;
      sum[half] = FIRST ? 0 : sum[half] * correction[half];
    }
  }

  DEVICE void exponentiate(Scores& scores) {
#pragma unroll
    for (int i = 0; i < BLOCK_KEYS / 2; ++i) {
      scores[i] = hopper::fast_exp2(fmaf(scores[i], scale, -peak[i / 2 % 2]));
      sum[i / 2 % 2] += scores[i];
    }
  }

  DEVICE void pack(const Scores& scores, Weights& weights) const {
#pragma unroll
    for (int i = 0; i < BLOCK_KEYS / 4; ++i)
      weights[i / 4][i % 4] = hopper::pack_bf16(scores[i * 2], scores[i * 2 + 1]);
  }

  DEVICE void end_rows() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float pair = sum[half] + __shfl_xor_sync(~0u, sum[half], 1);
      factor[half] = hopper::reciprocal(pair + __shfl_xor_sync(~0u, pair, 2));
    }
  }

  DEVICE void normalize(Out& out) const {
#pragma unroll
    for (int i = 0; i < HEAD_V / 2; ++i) out[i] *= factor[i / 2 % 2];
  }
};

// FP8 products are so short that exponentials, conversions and sums would take longer than they do. None is needed:
// - The byte of an e4m3 number is 8 log2 of it plus a constant, to within 2% RMS, which is less than its rounding
//   (Schraudolph, 1999). So a weight's byte is a linear function of its score, rounded.
// - Floats just under one are 2^-24 apart. One saturating multiply-add gives 1 - byte * 2^-24: it rounds, stops at
//   byte zero, and leaves the byte in the float's low bits. The peak is taken off beforehand, not in that step, so
//   that the largest weight is not rounded.
// - The values end in columns of ones, so the tensor cores sum the weights as they were rounded.
//
// The tensor cores add FP8 products with about 14 bits, which over a long row loses most of the values' mean. So each
// block's product starts from zero, and `total` gathers them in float32.
struct Fp8Softmax {
  static constexpr int V_COLUMNS = HEAD_V + 8, SUMS_AT = HEAD_V / 2;
  // 126 is the largest finite byte, and its weight lies on the mean line of the others.
  static constexpr float OCTAVE = 0x1p-21f, TOP_WEIGHT = 1 - 126 * 0x1p-24f;
  using Out = float[V_COLUMNS / 2];
  using Weights = uint32_t[BLOCK_KEYS / 32][4];
  float total[HEAD_V / 2] = {}, sum[2] = {}, row_scale[2], peak[2];
  float2 key_scales, scale[2];
  float value_scale, out_scale, ended_scale;  // `total` counts in units of its latest block's value scale
  float decay[2], rescale;                    // for the block whose weights are ready
  float due_decay[2] = {}, due_rescale = 0;   // for the block whose product is in `out`

  DEVICE void scale_row(int half, float scale_log2) { row_scale[half] = scale_log2; }
  DEVICE void scale_block(const BlockScales& block) {
    key_scales = block.keys[threadIdx.x % 4], value_scale = block.values;
  }

  DEVICE void gather(const Out& out) {
#pragma unroll
    for (int half = 0; half < 2; ++half) sum[half] = fmaf(sum[half], due_decay[half], out[SUMS_AT + 2 * half]);
#pragma unroll
    for (int i = 0; i < HEAD_V / 2; ++i) total[i] = fmaf(total[i], due_decay[i / 2 % 2] * due_rescale, out[i]);
  }

  DEVICE void correct(const Out& out) {
    gather(out);
    due_decay[0] = decay[0], due_decay[1] = decay[1], due_rescale = rescale;
  }

  template <bool FIRST> DEVICE void raise_peaks(const Scores& scores) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Above zero, so that masked scores stay infinite.
      scale[half] = {fmaf(row_scale[half], key_scales.x, FLT_MIN), fmaf(row_scale[half], key_scales.y, FLT_MIN)};
      const float2 own = largest(scores, half);
      // Rounded up, so that no byte passes the top weight's.
      float top = fmaxf(__fmul_ru(own.x, scale[half].x), __fmul_ru(own.y, scale[half].y));
      top = fmaxf(row_max(top), FIRST ? NO_PEAK : peak[half]);
      decay[half] = FIRST ? 0 : hopper::fast_exp2(peak[half] - top);
      peak[half] = top;
    }
    rescale = FIRST ? 0 : out_scale * hopper::reciprocal(value_scale);
    out_scale = value_scale;
  }

  DEVICE void exponentiate(Scores& scores) const {
#pragma unroll
    for (int i = 0; i < BLOCK_KEYS / 2; ++i) {
      const int half = i / 2 % 2;
      const float octaves = fmaf(scores[i], i % 2 ? scale[half].y : scale[half].x, -peak[half]);
      scores[i] = __saturatef(fmaf(octaves, -OCTAVE, TOP_WEIGHT));
    }
  }

  // This takes each 16 keys in another order, which the packed values match.
  DEVICE void pack(const Scores& scores, Weights& weights) const {
    constexpr uint32_t FOUR_ONES = 0x3f800000u * 0x01010101u;
#pragma unroll
    for (int i = 0; i < BLOCK_KEYS / 8; ++i) {
      auto bits = [&](int at) { return __float_as_uint(scores[i / 2 * 8 + i % 2 * 2 + at]); };
      weights[i / 4][i % 4] = FOUR_ONES - (bits(0) + (bits(1) << 8)) - ((bits(4) + (bits(5) << 8)) << 16);
    }
  }

  DEVICE void end_rows() { ended_scale = out_scale; }

  DEVICE void normalize(Out& out) {
    gather(out);
    const float factor[2] = {ended_scale * hopper::reciprocal(sum[0]), ended_scale * hopper::reciprocal(sum[1])};
#pragma unroll
    for (int i = 0; i < HEAD_V / 2; ++i) out[i] = total[i] * factor[i / 2 % 2], total[i] = 0;
    sum[0] = sum[1] = 0;
  }
};
