// Chooses a token from a row of logits, by the rules of Draw in backends/interface.py.
#pragma once

#include <bit>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "kernels/tiles.h"
#include "simd/math.h"

namespace selfright::SELFRIGHT_ISA {

inline void penalize(const Draw& draw, float* scores) {
  // 1 for a token that was seen, plus 2 for each time that it was generated. Zero between calls.
  static thread_local std::vector<int32_t> uses;
  uses.resize(std::max<size_t>(uses.size(), draw.width));
  for (size_t i = 0; i < draw.history.size(); ++i) {
    int32_t& use = uses[draw.history[i]];
    use = (use | 1) + (i >= draw.prompt_length ? 2 : 0);
  }
  for (const int32_t token : draw.history) {
    const int32_t use = std::exchange(uses[token], 0);
    float score = scores[token];
    if (use == 0 || score == -kInfinity) continue;
    score = score > 0 ? score / draw.repetition_penalty : score * draw.repetition_penalty;
    if (use > 1) score -= draw.frequency_penalty * float(use / 2) + draw.presence_penalty;
    scores[token] = score != score ? 0 : std::clamp(score, -FLT_MAX, FLT_MAX);
  }
}

// Applies constraints, bias and penalties. What may not be chosen becomes minus infinity.
inline void adjust(const Draw& draw, float* scores, int padded) {
  size_t limit = draw.vocab_limit;
  if (draw.restricted) {
    limit = std::min(limit, 32 * draw.allowed.size());
    const U32 bits = (U32{} + 1) << U32(lane_numbers());
    for (size_t i = 0; i < limit; i += kLanes) {
      const uint32_t word = uint32_t(draw.allowed[i / 32]) >> i % 32;
      store(scores + i, (bits & word) != 0 ? load(scores + i) : splat(-kInfinity));
    }
  }
  std::fill(scores + limit, scores + padded, -kInfinity);
  for (const int32_t token : draw.banned) scores[token] = -kInfinity;
  for (size_t i = 0; i < draw.bias_ids.size(); ++i) scores[draw.bias_ids[i]] += draw.bias_values[i];
  penalize(draw, scores);
}

// The highest floor in [lowest, highest] such that the values at or above it measure at least
// `wanted`. Floats order as their sign and magnitude do, so bisecting those needs no sort.
template <class Measure>
float find_floor(const float* values, int size, float lowest, float highest, float wanted,
                 Measure measure) {
  const auto rank_of = [](float x) -> int64_t {
    return std::bit_cast<int32_t>(std::abs(x)) * (x < 0 ? -1 : 1);
  };
  const auto value_of = [](int64_t rank) {
    return std::copysign(std::bit_cast<float>(int32_t(std::abs(rank))), float(rank));
  };
  int64_t low = rank_of(lowest);
  int64_t high = rank_of(highest);
  while (low < high) {
    const int64_t middle = high - (high - low) / 2;
    const float floor = value_of(middle);
    const float found = sweep_sum(size, [&](int i) INLINED {
      const F32 value = load(values + i);
      return value >= floor ? measure(value) : F32{};
    });
    if (found >= wanted) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return value_of(low);
}

// Among the weights at or above `floor`, the one at which their running sum passes `share` of their
// total. The sum runs in doubles, a sweep at a time until it is about to pass.
inline int find_share(const float* weights, int size, float floor, double share) {
  const auto sum_from = [&](int first) INLINED {
    return sweep_sum(kSweep, [&](int i) INLINED {
      const F32 weight = load(weights + first + i);
      return weight >= floor ? weight : F32{};
    });
  };
  double remaining = 0;
  for (int i = 0; i < size; i += kSweep) remaining += sum_from(i);
  remaining *= share;
  // Rounding may leave a little over at the end, which goes to the last weight.
  int first = 0;
  double within = 0;
  for (int i = 0; i < size && remaining >= 0; i += kSweep) {
    const float sum = sum_from(i);
    if (sum == 0) continue;
    first = i;
    within = remaining;
    remaining -= sum;
  }
  int last = first;
  for (int i = first; i < first + kSweep && within >= 0; ++i) {
    if (weights[i] < floor) continue;
    within -= weights[i];
    last = i;
  }
  return last;
}

// Turns `weights`, which holds scores, into chances, and draws one. If `drawn_from` is given,
// it holds the scores too, and becomes the logits of those chances.
inline int draw_token(const Draw& draw, float* weights, int padded, float peak, float* drawn_from) {
  const bool top_k = draw.top_k > 0 && draw.top_k < draw.vocab_limit;
  const float least_score = top_k ? find_floor(weights, padded, -FLT_MAX, peak, float(draw.top_k),
                                               [](F32) { return splat(1); })
                                  : -kInfinity;
  const float temperature = draw.temperature;
  const float min_p = draw.min_p;
  const float total = sweep_sum(padded, [&](int i) INLINED {
    const F32 score = load(weights + i);
    F32 weight = exp((score - peak) / temperature);
    weight = (weight >= min_p) & (score >= least_score) ? weight : F32{};
    store(weights + i, weight);
    return weight;
  });

  // Tokens this light cannot make up the share that top_p drops, even all together.
  const float negligible = std::max(FLT_MIN, 0.5f * (1 - draw.top_p) * total / float(padded));
  static thread_local Scratch scratch;
  int32_t* first_tokens = scratch.get<int32_t>(padded / kLanes);  // of each vector that is kept
  int count = 0;
  for (int i = 0; i < padded; i += kLanes) {
    const F32 weight = load(weights + i);
    store(weights + count, weight);
    first_tokens[count / kLanes] = i;
    count += any(weight >= negligible) * kLanes;
  }
  if (count == 0) return Drawn::kNonFinite;
  const int size = round_up(count, kSweep);
  std::fill(weights + count, weights + size, 0.0f);
  const float floor = draw.top_p < 1 ? find_floor(weights, size, negligible, 1, draw.top_p * total,
                                                  [](F32 w) { return w; })
                                     : negligible;
  for (int i = 0; drawn_from && i < padded; i += kLanes) {
    const F32 score = load(drawn_from + i);
    const F32 logit = (score - peak) / temperature;
    const auto kept = (exp(logit) >= std::max(floor, min_p)) & (score >= least_score);
    store(drawn_from + i, kept ? logit : splat(-kInfinity));
  }
  const int chosen = find_share(weights, size, floor, draw.uniform);
  return first_tokens[chosen / kLanes] + chosen % kLanes;
}

inline void report(const Draw& draw, const float* logits, int padded, Drawn& drawn) {
  const float peak = largest(logits, padded);
  const float log_total =
      peak + std::log(sweep_sum(padded, [&](int i) INLINED { return exp(load(logits + i) - peak); }));
  const float chosen = logits[drawn.token];
  drawn.logprob = chosen - log_total;
  drawn.rank = 1 + int(std::count_if(logits, logits + draw.vocab_limit,
                                     [=](float logit) { return logit > chosen; }));
  const int count = std::min(draw.logprobs, draw.vocab_limit);
  if (count == 0) return;
  static thread_local Scratch scratch;
  int32_t* ids = scratch.get<int32_t>(draw.vocab_limit);
  std::iota(ids, ids + draw.vocab_limit, 0);
  std::partial_sort(ids, ids + count, ids + draw.vocab_limit, [=](int a, int b) {
    return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
  });
  drawn.top_ids.assign(
      ids, std::find_if(ids, ids + count, [=](int id) { return logits[id] == -kInfinity; }));
  for (const int id : drawn.top_ids) drawn.top_logprobs.push_back(logits[id] - log_total);
}

inline void sample(const Draw& draw, Drawn& drawn) {
  if (!all_finite(draw.logits, draw.width)) return;
  const int padded = round_up(draw.width, kSweep);
  static thread_local Scratch scratch;
  float* scores = scratch.get<float>(padded);
  std::copy_n(draw.logits, draw.width, scores);
  std::fill(scores + draw.width, scores + padded, -kInfinity);

  static thread_local Scratch reported_scratch;
  float* reported = draw.logprobs >= 0 ? reported_scratch.get<float>(padded) : nullptr;
  float* drawn_from = draw.processed && draw.forced < 0 ? reported : nullptr;
  if (reported && !drawn_from) std::copy_n(scores, padded, reported);
  drawn.token = draw.forced;
  if (draw.forced < 0) {
    adjust(draw, scores, padded);
    if (drawn_from) std::copy_n(scores, padded, drawn_from);
    const float peak = largest(scores, padded);
    if (peak == -kInfinity) {
      drawn.token = Drawn::kNothingAllowed;
    } else if (draw.temperature == 0) {
      drawn.token = int(std::find(scores, scores + padded, peak) - scores);
    } else {
      drawn.token = draw_token(draw, scores, padded, peak, drawn_from);
    }
  }
  if (drawn.token >= 0 && reported) report(draw, reported, padded, drawn);
}

}  // namespace selfright::SELFRIGHT_ISA
