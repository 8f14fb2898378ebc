// RoPE, the cache write and the rounding for FP8 attention, in one pass over the QKV product. It rounds as fp8.py does.
//
// A warp takes 16 tokens of one head. Of queries and keys it takes every eighth token of a block of 128, since those
// keys share a scale. Values have one scale for the whole block, so eight warps take it together. Lane 4g + t holds the
// warp's rows g and g + 8, its two `halves`, and of each the channels 32c + 8t to 32c + 8t + 7.
//
// Built with FP8_CACHE defined.
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "hopper.cuh"

using namespace hopper;

// More tries at a scale would cost more time than FP8 saves on short prompts, for 2% less error.
constexpr int QK_TRIES = 3;
constexpr int SIZE = 128, BLOCK_KEYS = 128, WARPS = 8, PAIRS = SIZE / 8, BLOCK_SCALES = 12, V_COLUMNS = SIZE + 8;
// A group's peak while its scale is sought: an eighth of e4m3's largest, so that sums of squares fit in FP16.
constexpr float PEAK = 56;
enum Kind { QUERY, KEY, VALUE };

struct Problem {
  const uint4* qkv;
  const float4* rotation;
  const int64_t* slots;
  uint8_t *keys, *values;
  uint4 *q, *k;
  uint32_t* v;
  float *q_scales, *kv_scales;
  int length, heads, kv_heads, page;
};

using Pairs = uint32_t[PAIRS];  // of BF16

DEVICE float2 unpack(uint32_t pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)}; }
DEVICE uint32_t narrow(__half2 x) { return __nv_cvt_halfraw2_to_fp8x2(x, __NV_SATFINITE, __NV_E4M3); }
DEVICE uint32_t narrow(float2 x) { return __nv_cvt_float2_to_fp8x2(x, __NV_SATFINITE, __NV_E4M3); }
DEVICE float add(float a, float b) { return a + b; }
DEVICE float larger(float a, float b) { return fmaxf(a, b); }

template <float JOIN(float, float), int FIRST, int LAST> DEVICE float across_lanes(float x) {
#pragma unroll
  for (int step = FIRST; step < LAST; step *= 2) x = JOIN(x, __shfl_xor_sync(~0u, x, step));
  return x;
}

// Joins the threads' shares over all the rows that have one scale.
template <Kind KIND, float JOIN(float, float)> DEVICE void across_group(float (&x)[2]) {
  if (KIND == QUERY) {
    x[0] = across_lanes<JOIN, 1, 4>(x[0]), x[1] = across_lanes<JOIN, 1, 4>(x[1]);
    return;
  }
  float joined = across_lanes<JOIN, 1, 32>(JOIN(x[0], x[1]));
  if (KIND == VALUE) {
    __shared__ float of_warps[WARPS];
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = joined;
    __syncthreads();
    joined = across_lanes<JOIN, 1, WARPS>(of_warps[threadIdx.x % WARPS]);
  }
  x[0] = x[1] = joined;
}

DEVICE float total(__half2 x) { return __low2float(x) + __high2float(x); }

// Leaves `scaled` ready to be rounded to e4m3, by the one of TRIES scales over an octave that rounds its group best.
template <Kind KIND, int TRIES>
DEVICE void choose_scales(const float (&x)[2][2 * PAIRS], __half2 (&scaled)[2][PAIRS], float (&scale)[2]) {
  float peak[2] = {1e-12f, 1e-12f}, energy[2], weight[2] = {1, 1}, least[2] = {INFINITY, INFINITY}, shrink[2] = {1, 1};
#pragma unroll
  for (int i = 0; i < 4 * PAIRS; ++i) peak[i % 2] = fmaxf(peak[i % 2], fabsf(x[i % 2][i / 2]));
  across_group<KIND, larger>(peak);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float by = PEAK * reciprocal(peak[half]);
    __half2 squares{};
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) {
      scaled[half][i] = __floats2half2_rn(x[half][2 * i] * by, x[half][2 * i + 1] * by);
      squares = __hfma2(scaled[half][i], scaled[half][i], squares);
    }
    energy[half] = total(squares);
    // Long keys draw most of the attention, so their errors count for more.
    if (KIND == KEY) weight[half] = across_lanes<add, 1, 4>(energy[half]), weight[half] *= weight[half];
  }
#pragma unroll
  for (int attempt = 0; attempt < TRIES; ++attempt) {
    const float tried = exp2f(-float(attempt) / TRIES);
    float error[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      __half2 squares{};
#pragma unroll
      for (int i = 0; i < PAIRS; ++i) {
        // 129 y has room for only four bits of y below 128 y, so its own rounding error is e4m3's.
        const __half2 y = attempt ? __hmul2_rn(scaled[half][i], __float2half2_rn(tried)) : scaled[half][i];
        const __half2 missed = __hfma2(y, __float2half2_rn(-129), __hmul2_rn(y, __float2half2_rn(129)));
        squares = __hfma2(missed, missed, squares);
      }
      error[half] = total(squares) * (weight[half] / (tried * tried));
    }
    across_group<KIND, add>(error);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      if (error[half] < least[half]) least[half] = error[half], shrink[half] = tried;
  }
  // Rows that meet in a large score are near parallel, so the error along a row matters most. The scale cancels it.
  float kept[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const __half2 by = __float2half2_rn(448 / PEAK * shrink[half]);
    __half2 along{};
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) {
      const __half2 y = __hmul2_rn(scaled[half][i], by), rounded = __nv_cvt_fp8x2_to_halfraw2(narrow(y), __NV_E4M3);
      along = __hfma2(scaled[half][i], __hsub2_rn(rounded, y), along);
      scaled[half][i] = y;
    }
    kept[half] = weight[half] * fmaf(energy[half], __low2float(by), total(along)), energy[half] *= weight[half];
  }
  across_group<KIND, add>(kept), across_group<KIND, add>(energy);
#pragma unroll
  for (int half = 0; half < 2; ++half)
    scale[half] = peak[half] * (1 / PEAK) * (energy[half] + 1e-3f) * reciprocal(kept[half] + 1e-3f);
}

// A Hadamard transform after random signs: the tensor cores mix each 16 channels, and butterflies mix those eight.
// It leaves the channels in another order, which queries and keys share.
DEVICE void rotate(const Pairs (&rows)[2], float (&x)[2][2 * PAIRS]) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const uint32_t signs = 0x9e3779b9u * (2 * t + 1) * 0x85ebca6bu;
  const uint32_t column = 0x3f803f80 ^ (__popc(2 * t & g) & 1) << 15 ^ __popc((2 * t + 1) & g) << 31;
#pragma unroll
  for (int i = 0; i < PAIRS; ++i) {
    auto operand = [&](int half, int pair) { return rows[half][pair] ^ (signs << pair & 0x80008000); };
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
        " {%10, %10, %10, %10};"
        : "=f"(x[0][2 * i]), "=f"(x[0][2 * i + 1]), "=f"(x[1][2 * i]), "=f"(x[1][2 * i + 1])
        : "r"(operand(0, i & ~1)), "r"(operand(1, i & ~1)), "r"(operand(0, i | 1)), "r"(operand(1, i | 1)),
          "r"(column), "r"(i % 2 ? column ^ 0x80008000 : column), "f"(0.f));
  }
#pragma unroll
  for (int stage = 0; stage < 3; ++stage)
#pragma unroll
    for (int i = 0; i < 4 * PAIRS; ++i) {
      const int half = i % 2, low = i / 2, high = low | 4 << stage;
      if (low == high) continue;
      const float sum = x[half][low] + x[half][high];
      x[half][high] = x[half][low] - x[half][high], x[half][low] = sum;
    }
}

// The first 64 channels pair with the last 64, and both of a pair are in one thread.
DEVICE void apply_rope(Pairs& row, const float4* angles) {
#pragma unroll
  for (int i = 0; i < PAIRS / 2; ++i) {
    const float4* at = angles + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 4 / 2;
    const float4 cosines = __ldg(at), sines = __ldg(at + SIZE / 8);
    const float2 cos = i % 2 ? float2{cosines.z, cosines.w} : float2{cosines.x, cosines.y};
    const float2 sin = i % 2 ? float2{sines.z, sines.w} : float2{sines.x, sines.y};
    const float2 low = unpack(row[i]), high = unpack(row[i + PAIRS / 2]);
    row[i] = pack_bf16(low.x * cos.x - high.x * sin.x, low.y * cos.y - high.y * sin.y);
    row[i + PAIRS / 2] = pack_bf16(high.x * cos.x + low.x * sin.x, high.y * cos.y + low.y * sin.y);
  }
}

DEVICE void write_cache(const Problem& p, uint8_t* cache, const Pairs& row, uint32_t slot, int kv_head) {
  const int64_t entry = (int64_t(slot / p.page) * p.kv_heads + kv_head) * p.page + slot % p.page;
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    const int64_t at = entry * (SIZE / 8) + 4 * c + threadIdx.x % 4;
    auto bytes = [&](int i) { return narrow(unpack(row[4 * c + i])) | narrow(unpack(row[4 * c + i + 1])) << 16; };
    if (FP8_CACHE) reinterpret_cast<uint2*>(cache)[at] = {bytes(0), bytes(2)};
    else reinterpret_cast<uint4*>(cache)[at] = {row[4 * c], row[4 * c + 1], row[4 * c + 2], row[4 * c + 3]};
  }
}

DEVICE __half2 transposed(__half2 x) {
  uint32_t bits = reinterpret_cast<uint32_t&>(x);
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(bits));
  return reinterpret_cast<__half2&>(bits);
}

// `head` counts among those of its kind, and `part` is which 16 of the block's tokens.
template <Kind KIND> DEVICE void run(const Problem& p, int head, int part) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, batch = blockIdx.z;
  const int source = head + (KIND == QUERY ? 0 : p.heads + (KIND == VALUE) * p.kv_heads);
  int token[2], slot[2];
  int64_t row[2];
  Pairs rows[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    token[half] = blockIdx.y * BLOCK_KEYS + (KIND == VALUE ? 16 * part + 8 * half + g : 8 * (8 * half + g) + part);
    row[half] = int64_t(batch) * p.length + min(token[half], p.length - 1);
    if (KIND != QUERY) slot[half] = __ldg(p.slots + row[half]);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const uint4* from = p.qkv + ((row[half] * (p.heads + 2 * p.kv_heads) + source) * (SIZE / 8) + 4 * c + t);
      const uint4 chunk = token[half] < p.length ? __ldcs(from) : uint4{};
      rows[half][4 * c] = chunk.x, rows[half][4 * c + 1] = chunk.y;
      rows[half][4 * c + 2] = chunk.z, rows[half][4 * c + 3] = chunk.w;
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (KIND != VALUE) apply_rope(rows[half], p.rotation + row[half] * (SIZE / 4));
    if (KIND != QUERY && token[half] < p.length)
      write_cache(p, KIND == KEY ? p.keys : p.values, rows[half], slot[half], head);
  }

  float x[2][2 * PAIRS], scale[2];
  __half2 scaled[2][PAIRS];
  const int64_t kv_block = (int64_t(batch) * p.kv_heads + head) * gridDim.y + blockIdx.y;
  if constexpr (KIND == VALUE) {
#pragma unroll
    for (int i = 0; i < 2 * PAIRS; ++i) {
      const float2 pair = unpack(rows[i % 2][i / 2]);
      x[i % 2][i / 2 * 2] = pair.x, x[i % 2][i / 2 * 2 + 1] = pair.y;
    }
    choose_scales<KIND, 2>(x, scaled, scale);
    if (threadIdx.x == 0) p.kv_scales[kv_block * BLOCK_SCALES + WARPS] = scale[0];
    // Transposed, a lane has keys 2t, 2t + 1, 2t + 8 and 2t + 9 of a channel: the order that attention reads them in.
    uint32_t* to = p.v + ((kv_block * WARPS + part) * V_COLUMNS * 4 + t);
#pragma unroll
    for (int i = 0; i < PAIRS; ++i)
      to[4 * (i / 4 * 32 + g / 2 * 8 + i % 4 * 2 + g % 2)] =
          narrow(transposed(scaled[0][i])) | narrow(transposed(scaled[1][i])) << 16;
    to[4 * (SIZE + g)] = 0x38383838;  // ones
  } else {
    rotate(rows, x);
    choose_scales<KIND, QK_TRIES>(x, scaled, scale);
    const float norm = rsqrtf(SIZE);  // of the transform
    if (KIND == KEY && threadIdx.x % 32 == 0) p.kv_scales[kv_block * BLOCK_SCALES + part] = scale[0] * norm;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (token[half] >= p.length) continue;
      if (KIND == QUERY && t == 0)
        p.q_scales[(int64_t(batch) * p.heads + head) * ((p.length + 63) & -64) + token[half]] = scale[half] * norm;
      uint4* to = (KIND == QUERY ? p.q : p.k) + ((row[half] * (KIND == QUERY ? p.heads : p.kv_heads) + head) * 8 + t);
      auto bytes = [&](int i) { return narrow(scaled[half][2 * i]) | narrow(scaled[half][2 * i + 1]) << 16; };
      to[0] = {bytes(0), bytes(1), bytes(2), bytes(3)}, to[4] = {bytes(4), bytes(5), bytes(6), bytes(7)};
    }
  }
}

__global__ void __launch_bounds__(32 * WARPS, 3) rope_and_quantize(const __grid_constant__ Problem p) {
  const int warp = uniform(threadIdx.x / 32), rotated_heads = p.heads + p.kv_heads;
  if (blockIdx.x < p.kv_heads) return run<VALUE>(p, blockIdx.x, warp);
  // Neighbouring warps take the same tokens, and so find their angles in L1.
  const int index = (blockIdx.x - p.kv_heads) * WARPS + warp, head = index % rotated_heads;
  if (head < p.heads) run<QUERY>(p, head, index / rotated_heads);
  else run<KEY>(p, head - p.heads, index / rotated_heads);
}

extern "C" const char* prepare(const uint4* qkv, const float4* rotation, const int64_t* slots, uint8_t* keys,
                               uint8_t* values, uint4* q, uint4* k, uint32_t* v, float* q_scales, float* kv_scales,
                               int64_t batch, int64_t length, int64_t heads, int64_t kv_heads, int64_t page,
                               cudaStream_t stream) {
  const dim3 grid(heads + 2 * kv_heads, (length + BLOCK_KEYS - 1) / BLOCK_KEYS, batch);
  rope_and_quantize<<<grid, 32 * WARPS, 0, stream>>>(
      {qkv, rotation, slots, keys, values, q, k, v, q_scales, kv_scales,
       int(length), int(heads), int(kv_heads), int(page)});
  CUDA_TRY(cudaGetLastError());
  return nullptr;
}
