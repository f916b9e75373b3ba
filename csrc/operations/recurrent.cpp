// Layers that carry a state from token to token. Prefill and decode run the same recurrence.
#include <cmath>

#include "kernels/prefetch.h"
#include "operation.h"
#include "simd/math.h"

namespace selfright::SELFRIGHT_ISA {

// A slot holds the last taps - 1 rows.
void causal_conv(Step& step, View x, Vector* filters, const StateLayer& state, View out) {
  const Batch& batch = step.batch;
  const float* weight = filters->transposed(x.width);  // [taps][width]
  const int taps = int(filters->values().size()) / x.width;
  constexpr int kColumns = 512;
  const int chunks = divide_up(x.width, kColumns);
  step.pool.run(size_t(batch.sequences()) * chunks, [&](size_t task) {
    const int sequence = int(task / chunks);
    const int column = int(task % chunks) * kColumns;
    const int width = std::min(kColumns, x.width - column);
    const int first = batch.row_starts[sequence];
    const auto kept = [&](int slot, int age) { return state.slot(slot) + age * x.width + column; };

    // A copy, since a row may overwrite the slot that later rows still read.
    static thread_local Scratch scratch;
    float* before = scratch.get<float>(size_t(taps) * kColumns);
    for (int i = 0; i < taps - 1; ++i) {
      if (const int slot = batch.state_in[sequence]; slot >= 0) {
        std::copy_n(kept(slot, i), width, before + i * kColumns);
      } else {
        std::fill_n(before + i * kColumns, width, 0.0f);
      }
    }
    for (int row = first; row < batch.row_starts[sequence + 1]; ++row) {
      const auto input = [&](int tap) INLINED -> const float* {
        const int source = row - (taps - 1) + tap;
        return source >= first ? x.row(source) + column : before + (row - first + tap) * kColumns;
      };
      for_lanes(width, [&](Lanes lanes) INLINED {
        F32 sum = {};
        for (int tap = 0; tap < taps; ++tap) {
          sum = fma(lanes.load(input(tap)), lanes.load(weight + tap * x.width + column), sum);
        }
        lanes.store(out.row(row) + column, activate(sum, Activation::silu));
      });
      for (int tap = 1; tap < taps && batch.state_out[row] >= 0; ++tap) {
        std::copy_n(input(tap), width, kept(batch.state_out[row], tap - 1));
      }
    }
  });
}
OPERATION(causal_conv);

// One token's update of 32 columns of a head's state, [key_dim][32], from `from` to `to`.
INLINE void delta_step(const float* from, float* to, const float* q, const float* k, int key_dim,
                       float decay, float beta, const float* v, float* out) {
  F32 change[kPanelVectors] = {};
  for (int i = 0; i < key_dim; ++i) {
    UNROLL for (int c = 0; c < kPanelVectors; ++c) {
      change[c] = fma(load(from + i * kPanel + c * kLanes), splat(k[i]), change[c]);
    }
  }
  UNROLL for (int c = 0; c < kPanelVectors; ++c) {
    change[c] = (load(v + c * kLanes) - change[c] * decay) * beta;
  }
  F32 result[kPanelVectors] = {};
  Prefetcher next(reinterpret_cast<const std::byte*>(from + key_dim * kPanel), kCacheLine, 1);
  for (int i = 0; i < key_dim; ++i) {
    next.fetch<kPanelLine / kCacheLine>();
    UNROLL for (int c = 0; c < kPanelVectors; ++c) {
      const int at = i * kPanel + c * kLanes;
      const F32 updated = fma(change[c], splat(k[i]), load(from + at) * decay);
      store(to + at, updated);
      result[c] = fma(updated, splat(q[i]), result[c]);
    }
  }
  UNROLL for (int c = 0; c < kPanelVectors; ++c) store(out + c * kLanes, result[c]);
}

struct DeltaRule {
  auto fields() { return std::tie(key_heads, value_heads, key_dim, value_dim, a_log, dt_bias); }

  int key_heads;
  int value_heads;
  int key_dim;
  int value_dim;
  const float* a_log;
  const float* dt_bias;
};

// A slot holds [value_heads][panels of value_dim][key_dim][32].
void gated_delta(Step& step, View q, View k, View v, View a, View b, const DeltaRule& rule,
                 const StateLayer& state, View out) {
  const Batch& batch = step.batch;
  const int key_dim = rule.key_dim;
  const int panels = divide_up(rule.value_dim, kPanel);
  const size_t panel_floats = size_t(key_dim) * kPanel;
  step.pool.run(size_t(batch.sequences()) * rule.value_heads, [&](size_t task) {
    const int sequence = int(task / rule.value_heads);
    const int head = int(task % rule.value_heads);
    const int key_column = head / (rule.value_heads / rule.key_heads) * key_dim;
    const int first = batch.row_starts[sequence];
    const int rows = batch.row_starts[sequence + 1] - first;

    // For each row: its unit q and k, its decay and its beta.
    const size_t stride = 2 * key_dim + 2;
    static thread_local Scratch scratch;
    float* running = scratch.get<float>(panel_floats + rows * stride);
    float* tokens = running + panel_floats;
    const auto normalize = [&](const float* from, float factor, float* to) {
      const float scale = factor / std::sqrt(sum_of_squares(from, key_dim) + 1e-6f);
      for_lanes(key_dim, [&](Lanes lanes) INLINED { lanes.store(to, lanes.load(from) * scale); });
    };
    for (int r = 0; r < rows; ++r) {
      float* token = tokens + r * stride;
      normalize(q.row(first + r) + key_column, 1 / std::sqrt(float(key_dim)), token);
      normalize(k.row(first + r) + key_column, 1, token + key_dim);
      const float rate = a.row(first + r)[head] + rule.dt_bias[head];
      const float softplus = rate > 20 ? rate : std::log1p(std::exp(rate));
      token[2 * key_dim] = std::exp(-std::exp(rule.a_log[head]) * softplus);
      token[2 * key_dim + 1] = 1 / (1 + std::exp(-b.row(first + r)[head]));
    }

    for (int panel = 0; panel < panels; ++panel) {
      const auto place = [&](int slot) {
        return slot < 0 ? running : state.slot(slot) + (head * panels + panel) * panel_floats;
      };
      const int column = head * rule.value_dim + panel * kPanel;
      const int width = std::min(kPanel, rule.value_dim - panel * kPanel);
      const float* from = place(batch.state_in[sequence]);
      if (from == running) std::fill_n(running, panel_floats, 0.0f);
      for (int r = 0; r < rows; ++r) {
        const float* token = tokens + r * stride;
        float* to = place(batch.state_out[first + r]);
        float values[kPanel] = {};
        float results[kPanel];
        std::copy_n(v.row(first + r) + column, width, values);
        delta_step(from, to, token, token + key_dim, key_dim, token[2 * key_dim],
                   token[2 * key_dim + 1], values, results);
        std::copy_n(results, width, out.row(first + r) + column);
        from = to;
      }
    }
  });
}
OPERATION(gated_delta);

}  // namespace selfright::SELFRIGHT_ISA
