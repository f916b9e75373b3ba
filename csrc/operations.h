// Each function checks one operation's shapes and appends it to a program. ops/ says what the
// operations mean. `out` never overlaps an input, and a null vector is an absent one.
#pragma once

#include <optional>

#include "program.h"

namespace selfright::operations {

using MatrixPtr = std::shared_ptr<Matrix>;
using VectorPtr = std::shared_ptr<Vector>;
using Label = const std::string&;

struct LinearPart {
  Tensor x;
  Tensor out;
  MatrixPtr matrix;
  VectorPtr bias;
  MatrixPtr up;
  VectorPtr up_bias;
  Activation activation;
  std::optional<Tensor> residual;
};

struct ExpertPart {
  MatrixPtr gate;
  MatrixPtr up;
  MatrixPtr down;
};

void embed(Program&, Label, Tensor out, MatrixPtr table, float scale, std::optional<int> first);
void embed_positions(Program&, Label, Tensor out, MatrixPtr table, int offset);
void input(Program&, Label, Tensor out, size_t index);
void select_outputs(Program&, Label, Tensor out, Tensor x);
void merge_rows(Program&, Label, Tensor out, Tensor x);
// Each of `heads` heads of `out` is a's head, then b's.
void join_heads(Program&, Label, Tensor out, Tensor a, Tensor b, int heads);
// Hands control to `call`, which talks to other ranks. An absent tensor is an empty view.
void exchange(Program&, Label, std::optional<Tensor> out, std::optional<Tensor> x,
              std::function<void(View x, View out)> call);

void linear(Program&, Label, std::vector<LinearPart> parts);
void experts(Program&, Label, Tensor out, Tensor x, Tensor logits, Router router, VectorPtr bias,
             std::vector<std::optional<ExpertPart>> parts, Activation activation);

void norm(Program&, Label, Tensor out, Tensor x, VectorPtr weight, VectorPtr bias, float eps);
void add(Program&, Label, Tensor out, Tensor a, Tensor b);
void gate(Program&, Label, Tensor out, Tensor x, Tensor gates, Activation activation);
void rope_angles(Program&, Label, Tensor out, std::vector<float> frequencies,
                 std::vector<int32_t> axes, float scale);
void rope(Program&, Label, Tensor out, Tensor x, Tensor angles, int head_dim, bool interleaved);

// Without `v` the layer is latent: the first columns of its keys are its values.
void attention(Program&, Label, Tensor out, Tensor q, Tensor k, std::optional<Tensor> v,
               Attention spec);
// `weight` is [taps][width].
void causal_conv(Program&, Label, Tensor out, Tensor x, VectorPtr weight);
void gated_delta(Program&, Label, Tensor out, Tensor q, Tensor k, Tensor v, Tensor a, Tensor b,
                 int key_heads, VectorPtr a_log, VectorPtr dt_bias);

}  // namespace selfright::operations
