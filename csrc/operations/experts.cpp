// A mixture of experts. Rows are grouped by expert, so a step reads each expert it uses just once.
#include <numeric>
#include <utility>

#include "kernels/multiply.h"
#include "operation.h"

namespace selfright::SELFRIGHT_ISA {

struct Router {
  auto fields() { return std::tie(top_k, scoring, normalize, scale, bias, groups, top_groups); }

  int top_k;
  std::string scoring;
  bool normalize;
  float scale;
  const float* bias;
  int groups;
  int top_groups;
  const float* factors = nullptr;
  bool weigh_inputs = false;
};

// It may have no gate, and has no matrices at all if it lives on another rank.
struct Expert {
  auto fields() { return std::tie(gate, up, down); }

  Projection gate;
  Projection up;
  Projection down;
};

struct Clamp {
  auto fields() { return std::tie(limit, alpha); }

  float limit;
  float alpha;
};

struct Choice {
  int expert;
  float weight;
  int place;  // its row among the grouped rows, if the expert is on this rank
};

// The best of `count` that is not yet taken, lowest first on a tie. NaN cannot lead it astray.
inline int take_best(const float* scores, bool* taken, int count) {
  int best = int(std::find(taken, taken + count, false) - taken);
  for (int i = best + 1; i < count; ++i) {
    if (scores[i] > scores[best] && !taken[i]) best = i;
  }
  taken[best] = true;
  return best;
}

// Rules out the experts of all but the best groups.
inline void limit_to_groups(const Router& router, const float* ranks, int experts, bool* taken) {
  const int size = experts / router.groups;
  static thread_local Scratch scores_scratch, chosen_scratch;
  float* scores = scores_scratch.get<float>(router.groups);
  bool* chosen = chosen_scratch.get<bool>(router.groups);
  for (int group = 0; group < router.groups; ++group) {
    const float* members = ranks + group * size;
    scores[group] = 0;
    chosen[group] = false;
    for (int i = 0; i < std::min(size, 2); ++i) {
      scores[group] += members[take_best(members, taken + group * size, size)];
    }
  }
  for (int i = 0; i < router.top_groups; ++i) take_best(scores, chosen, router.groups);
  for (int expert = 0; expert < experts; ++expert) taken[expert] = !chosen[expert / size];
}

inline void route(const Router& router, const float* logits, int experts, Choice* choices) {
  static thread_local Scratch scores_scratch, taken_scratch;
  float* scores = scores_scratch.get<float>(2 * size_t(experts));
  float* ranks = scores + experts;
  bool* taken = taken_scratch.get<bool>(experts);
  std::fill_n(taken, experts, false);

  const bool softmax = router.scoring == "softmax";
  const float peak = *std::max_element(logits, logits + experts);
  F32 totals = {};
  for_lanes(experts, [&](Lanes lanes) INLINED {
    const F32 score = softmax ? exp(lanes.load(logits) - peak) : sigmoid(lanes.load(logits));
    totals += lanes.present() ? score : F32{};
    lanes.store(scores, score);
  });
  const float total = softmax ? sum_of_lanes(totals) : 1;
  for_lanes(experts, [&](Lanes lanes) INLINED {
    const F32 score = lanes.load(scores) / total;
    lanes.store(scores, score);
    lanes.store(ranks, router.bias ? score + lanes.load(router.bias) : score);
  });
  if (router.groups > 1) limit_to_groups(router, ranks, experts, taken);

  float chosen_total = 1e-20f;
  for (int i = 0; i < router.top_k; ++i) {
    const int expert = take_best(ranks, taken, experts);
    choices[i] = {expert, scores[expert], 0};
    chosen_total += scores[expert];
  }
  for (int i = 0; i < router.top_k; ++i) {
    choices[i].weight = choices[i].weight / (router.normalize ? chosen_total : 1) * router.scale;
    if (router.factors) choices[i].weight *= router.factors[choices[i].expert];
  }
}

// Replaces the gates with the hidden values. A NaN passes through.
void clamped_swiglu(ThreadPool& pool, View gates, View ups, Clamp clamp) {
  const F32 limit = splat(clamp.limit);
  for_rows(pool, gates.rows, gates.width, [&](int row) {
    for_lanes(gates.width, [&](Lanes lanes) INLINED {
      const F32 gate = min(limit, lanes.load(gates.row(row)));
      const F32 up = min(limit, max(-limit, lanes.load(ups.row(row))));
      lanes.store(gates.row(row), (up + 1.0f) * (gate * sigmoid(gate * clamp.alpha)));
    });
  });
}

void run_experts(Step& step, View x, View logits, const Router& router, std::span<const Expert> all,
                 Activation activation, std::optional<Clamp> clamp, View out) {
  ThreadPool& pool = step.pool;
  const int count = int(all.size());
  std::vector<Choice> choices(size_t(x.rows) * router.top_k);
  const auto choices_of = [&](int row) {
    return std::span(choices).subspan(size_t(row) * router.top_k, router.top_k);
  };
  for_rows(pool, x.rows, count * router.top_k,
           [&](int row) { route(router, logits.row(row), count, choices_of(row).data()); });

  std::vector<int> starts(count + 1);
  const auto here = [&](const Choice& choice) { return all[choice.expert].up.matrix != nullptr; };
  int hidden_width = 1;
  for (Choice& choice : choices) {
    if (!here(choice)) continue;
    choice.place = starts[choice.expert + 1]++;
    hidden_width = all[choice.expert].up.matrix->outputs;
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (Choice& choice : choices) choice.place += starts[choice.expert];

  // The grouped inputs are dead once the hidden rows exist, so the results take their place.
  static thread_local Scratch grouped_scratch, hidden_scratch, ups_scratch;
  const View grouped = View::in(grouped_scratch, starts.back(), x.width);
  const View hidden = View::in(hidden_scratch, starts.back(), hidden_width);
  const View ups = clamp ? View::in(ups_scratch, starts.back(), hidden_width) : View();
  for_rows(pool, x.rows, x.width, [&](int row) {
    for (Choice& choice : choices_of(row)) {
      if (!here(choice)) continue;
      const float weight = router.weigh_inputs ? std::exchange(choice.weight, 1.0f) : 1.0f;
      for_lanes(x.width, [&](Lanes lanes) INLINED {
        lanes.store(grouped.row(choice.place), lanes.load(x.row(row)) * weight);
      });
    }
  });

  std::vector<Product> first, second;
  for (int expert = 0; expert < count; ++expert) {
    const int rows = starts[expert + 1] - starts[expert];
    if (rows == 0) continue;
    const View outer = grouped.slice(starts[expert], rows);
    const View inner = hidden.slice(starts[expert], rows);
    const auto& [gate, up, down] = all[expert];
    if (clamp) {
      first.push_back({outer, inner, gate});
      first.push_back({outer, ups.slice(starts[expert], rows), up});
    } else if (gate.matrix) {
      first.push_back({outer, inner, gate, up, activation});
    } else {
      first.push_back({outer, inner, up, {}, activation});
    }
    second.push_back({inner, outer, down});
  }
  multiply(pool, first, step.exact);
  if (clamp) clamped_swiglu(pool, hidden, ups, *clamp);
  multiply(pool, second, step.exact);

  for_rows(pool, x.rows, x.width, [&](int row) {
    for_lanes(x.width, [&](Lanes lanes) INLINED {
      F32 sum = {};
      for (const Choice& choice : choices_of(row)) {
        if (here(choice))
          sum = fma(lanes.load(grouped.row(choice.place)), splat(choice.weight), sum);
      }
      lanes.store(out.row(row), sum);
    });
  });
}

void experts(Step& step, View x, View logits, Router router, const std::vector<Expert>& all,
             Activation activation, std::optional<Clamp> clamp, const float* factors,
             bool weigh_inputs, View out) {
  router.factors = factors;
  router.weigh_inputs = weigh_inputs;
  for (int row = 0; row < x.rows; row += kExpertRows) {
    const int rows = std::min(kExpertRows, x.rows - row);
    run_experts(step, x.slice(row, rows), logits.slice(row, rows), router, all, activation, clamp,
                out.slice(row, rows));
  }
}
OPERATION(experts);

}  // namespace selfright::SELFRIGHT_ISA
