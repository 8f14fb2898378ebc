// Picks each token's experts from the router's logits. Every SM does so for itself, which saves a wait.
#pragma once
#include "worker.cuh"

// Orders as the numbers do. Zero is left for an expert that may not be picked.
DEVICE uint32_t rank_of(float score) {
  const uint32_t bits = __float_as_uint(score);
  return max(1u, bits >> 31 ? ~bits : bits | 1u << 31);
}

// A bit for each of the groups whose best two scores have the highest sums. Lane g looks through group g.
DEVICE uint32_t best_groups(const Routing& routing, const float* scores, int size, int lane) {
  float first = -INFINITY, second = -INFINITY;
  if (lane < routing.groups) {
    // Lanes start at different places, and so in different banks.
    int place = lane % size;
#pragma unroll 8
    for (int step = 0; step < size; ++step, place = place + 1 < size ? place + 1 : 0) {
      const float score = scores[lane * size + place];
      second = fmaxf(second, fminf(first, score)), first = fmaxf(first, score);
    }
  }
  const uint32_t own = lane < routing.groups ? rank_of(first + second) : 0;
  int better = 0;
#pragma unroll 4
  for (int group = 0; group < routing.groups; ++group) {
    const uint32_t other = __shfl_sync(~0u, own, group);
    better += other > own || (other == own && group < lane);
  }
  return __ballot_sync(~0u, better < routing.top_groups);
}

// One warp. A lane has every 32nd expert, and ends with one of the picks. Of equal scores, the lower expert wins.
template <int COUNT> DEVICE void route_token(Worker& worker, const Instruction& op, int token) {
  const Routing& routing = worker.program.routing;
  const float *logits = static_cast<const float*>(op.in) + token * routing.experts, *bias = op.route.bias;
  const int lane = worker.lane;
  float* scores = reinterpret_cast<float*>(worker.shared.scratch) + token * MAX_EXPERTS;
  float values[COUNT], biases[COUNT];
  uint32_t ranks[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    const int expert = min(32 * i + lane, routing.experts - 1);
    values[i] = logits[expert], biases[i] = bias ? __ldg(bias + expert) : 0;
  }
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    if (bias) values[i] = reciprocal(1 + fast_exp2(-LOG2_E * values[i]));
    scores[32 * i + lane] = values[i] + biases[i];
    ranks[i] = 32 * i + lane < routing.experts ? rank_of(values[i] + biases[i]) : 0;
  }
  __syncwarp();
  if (routing.top_groups < routing.groups) {
    const int size = routing.experts / routing.groups;
    const uint32_t allowed = best_groups(routing, scores, size, lane);
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      if (!(allowed >> (int((32 * i + lane + 0.5f) * reciprocal(size)) & 31) & 1)) ranks[i] = 0;
  }
  // The bias steers the choice, but is no part of a gate.
#pragma unroll
  for (int i = 0; i < COUNT; ++i) scores[32 * i + lane] = values[i];
  int pick = 0;
#pragma unroll 1
  for (int turn = 0; turn < routing.top_k; ++turn) {
    uint32_t own = 0, place = MAX_EXPERTS;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) own = max(own, ranks[i]);
    const uint32_t best = __reduce_max_sync(~0u, own);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) place = min(place, ranks[i] == best ? 32 * i + lane : MAX_EXPERTS);
    place = __reduce_min_sync(~0u, place);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) ranks[i] = place == 32 * i + lane ? 0 : ranks[i];
    if (lane == turn) pick = place;
  }
  __syncwarp();
  float gate = scores[pick];
  if (!bias) gate = fast_exp2(LOG2_E * (gate - __shfl_sync(~0u, gate, 0)));
  const float total = warp_sum(lane < routing.top_k ? gate : 0);
  if (lane >= routing.top_k) return;
  Picks& picks = worker.shared.picks;
  const unsigned own = pick - routing.first_expert;
  picks.experts[token][lane] = own;
  picks.gates[token][lane] = gate * routing.gate_scale * reciprocal(total + 1e-20f);
  if (own < routing.own_experts) atomicOr(picks.bits + own / 32, 1u << own % 32);
}

DEVICE void route(Worker& worker, const Instruction& op) {
  Picks& picks = worker.shared.picks;
  if (threadIdx.x < MAX_EXPERTS / 32) picks.bits[threadIdx.x] = 0;
  worker.sync();
  worker.await_input();
#pragma unroll 1
  for (int token = worker.warp; token < worker.program.tokens; token += WARPS) {
    if (worker.program.routing.experts <= 256) route_token<8>(worker, op, token);
    else route_token<16>(worker, op, token);
  }
  worker.sync();
  if (worker.warp) return;
  // Lane w lists the experts of word w, after those of the words before it.
  uint32_t bits = worker.lane < MAX_EXPERTS / 32 ? picks.bits[worker.lane] : 0;
  int end = __popc(bits);
#pragma unroll
  for (int step = 1; step < MAX_EXPERTS / 32; step *= 2) {
    const int before = __shfl_up_sync(~0u, end, step);
    if (worker.lane >= step) end += before;
  }
  if (worker.lane == MAX_EXPERTS / 32 - 1) picks.count = end;
  for (; bits; bits &= bits - 1) picks.read[end - __popc(bits)] = 32 * worker.lane + __ffs(bits) - 1;
  __syncwarp();
  named_arrive(ROUTED_BARRIER, 64);
}
