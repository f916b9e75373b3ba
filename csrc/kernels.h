// What each instruction set's build of the kernels offers. The callers check every shape and index
// first (operations.cpp, batch.cpp); the kernels trust them.
//
// The same-bits rule: a result is a function of its own row and sequence alone. One SIMD lane owns
// one output and walks the inner dimension in order, so tiles and threads cannot change it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "batch.h"
#include "cache.h"
#include "matrix.h"
#include "thread_pool.h"

namespace selfright {

struct View {
  float* row(size_t index) const { return data + index * stride; }
  View slice(int first_row, int count) const { return {row(first_row), stride, count, width}; }
  View columns(int first, int count) const { return {data + first, stride, rows, count}; }

  float* data = nullptr;
  size_t stride = 0;
  int rows = 0;
  int width = 0;
};

enum class Activation { none, silu, gelu, gelu_tanh, relu, sigmoid };

// Row rows[i] of a product gains narrow.row(i) times `up`. The rows ascend.
struct Update {
  std::span<const int> rows;
  View narrow;
  const Matrix* up;
};

struct Projection {
  const Matrix* matrix = nullptr;
  const float* bias = nullptr;
  std::span<const Update> updates = {};
};

// out = activation(first(x)) * up(x) + residual, where `up` and `residual` are optional.
struct Product {
  View x;
  View out;
  Projection first;
  Projection up = {};
  Activation activation = Activation::none;
  View residual = {};
};

struct Attention {
  int heads;
  int kv_heads;
  float scale;
  int window;  // 0 for none
  bool causal;
};

struct DeltaRule {
  int key_heads;
  int value_heads;
  int key_dim;
  int value_dim;
  const float* a_log;
  const float* dt_bias;
};

struct Router {
  int top_k;
  bool softmax;  // else sigmoid
  bool normalize;
  float scale;
  const float* bias;
  int groups;
  int top_groups;
};

// Rows are routed this many at a time, which bounds the copies that grouping makes.
constexpr int kExpertRows = 512;

// All null if it lives on another rank.
struct Expert {
  const Matrix* gate;
  const Matrix* up;
  const Matrix* down;
};

// See Draw and Drawn in backends/interface.py.
struct Draw {
  const float* logits;
  int width;
  int vocab_limit;
  double uniform;
  float temperature;
  int top_k;
  float top_p;
  float min_p;
  int logprobs;
  int forced;
  float presence_penalty;
  float frequency_penalty;
  float repetition_penalty;
  std::span<const int32_t> history;
  size_t prompt_length;
  std::span<const int32_t> bias_ids;
  std::span<const float> bias_values;
  std::span<const int32_t> banned;
  bool restricted;
  std::span<const int32_t> allowed;
};

struct Drawn {
  static constexpr int kNonFinite = -1;
  static constexpr int kNothingAllowed = -2;

  int token = kNonFinite;
  float logprob = 0;
  int rank = 0;
  std::vector<int> top_ids;
  std::vector<float> top_logprobs;
};

struct Kernels {
  // Returns the bytes written, at most layout.max_panel_bytes().
  size_t (*pack_panel)(const Matrix&, const SourceRows&, std::byte* out);
  // An id outside the table, after `offset` is added, gives zeros.
  void (*embed)(ThreadPool&, const Matrix&, const int32_t* ids, int offset, float scale, View out);
  // With `exact`, activations are rounded only for a rotated matrix, which has no other form.
  void (*multiply)(ThreadPool&, std::span<const Product>, bool exact);
  void (*experts)(ThreadPool&, View x, View logits, const Router&, std::span<const Expert>,
                  Activation, bool exact, View out);

  // A layer norm if there is a bias, else an RMS norm; of each run of `size` columns.
  void (*norm)(ThreadPool&, View x, const float* weight, const float* bias, int size, float eps,
               View out);
  void (*add)(ThreadPool&, View a, View b, View out);
  void (*gate)(ThreadPool&, View x, View gate, Activation, View out);
  void (*rope)(ThreadPool&, View x, View angles, int head_dim, bool interleaved, View out);

  // Writes k and v to the cache, then attends. A latent layer's k is its whole row; v is unused.
  void (*attend)(ThreadPool&, const Batch&, const PagedLayer&, const Attention&, View q, View k,
                 View v, View out);
  void (*causal_conv)(ThreadPool&, const Batch&, const StateLayer&, View x, const float* weight,
                      int taps, View out);
  void (*gated_delta)(ThreadPool&, const Batch&, const StateLayer&, const DeltaRule&, View q,
                      View k, View v, View a, View b, View out);

  void (*sample)(const Draw&, Drawn&);
};

// The builds that this CPU can run, best first.
std::vector<std::string> supported_isas();
const Kernels& kernels_for(const std::string& isa);

}  // namespace selfright
