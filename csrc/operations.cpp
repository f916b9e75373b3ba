#include "operations.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace selfright::operations {
namespace {

// Checks an operation's arguments, naming it in any error, and has the program keep them alive.
class Arguments {
 public:
  // All the tensors must hold the same rows.
  Arguments(Program& program, Label label, std::initializer_list<Tensor> tensors)
      : program_(program), label_(label), first_(*tensors.begin()) {
    for (const Tensor& tensor : tensors) also(tensor);
  }

  template <class... Parts>
  void expect(bool holds, const Parts&... message) const {
    check(holds, label_, ": ", message...);
  }

  void also(const Tensor& tensor) const {
    program_.use(tensor);
    expect(tensor.same_rows(first_), "its inputs hold different rows");
  }

  void per_token() const { expect(first_.per_token(), "it needs a row for each token"); }

  void width(const Tensor& tensor, int64_t wanted, const char* name) const {
    expect(tensor.width == wanted, name, " has a width of ", tensor.width, ", not ", wanted);
  }

  // Returns the width of one part.
  int parts(const Tensor& tensor, int64_t count, const char* name) const {
    expect(count >= 1 && tensor.width % count == 0, name, "'s width of ", tensor.width,
           " is not a multiple of ", count);
    return int(tensor.width / count);
  }

  void matrix(const MatrixPtr& matrix, int outputs, int inputs) const {
    expect(matrix != nullptr, "a matrix is missing");
    expect(matrix->outputs == outputs && matrix->inputs == inputs, matrix->name, " is [",
           matrix->outputs, ", ", matrix->inputs, "], not [", outputs, ", ", inputs, "]");
    program_.use(matrix);
  }

  void vector(const VectorPtr& vector, size_t size, const char* name) const {
    if (!vector) return;
    expect(vector->size == size, name, " has ", vector->size, " values, not ", size);
    program_.use(vector);
  }

 private:
  Program& program_;
  Label label_;
  const Tensor first_;
};

const float* values_of(const VectorPtr& vector) { return vector ? vector->values.data() : nullptr; }

StateLayer state_layer(const Program& p, size_t offset) {
  const Pool& states = p.device().cache.states;
  return {states.data() + offset, states.entry_bytes()};
}

// Attention that caches nothing runs the paged kernel over pages that last for one call.
void attend_densely(Program& p, PagedLayer layer, const Attention& spec, View q, View k, View v,
                    View out) {
  Batch batch;
  batch.tokens = p.batch().tokens;
  batch.row_starts = p.batch().row_starts;
  const std::vector<int32_t> nothing_computed(p.batch().sequences());
  batch.computed = nothing_computed;
  batch.prepare(batch.rows(), 0);

  batch.pages_width =
      *std::max_element(batch.positions.begin(), batch.positions.end()) / kStrip + 1;
  std::vector<int32_t> pages(batch.sequences() * batch.pages_width);
  int32_t used = 0;
  for (int row = 0; row < batch.rows(); ++row) {
    if (batch.positions[row] % kStrip != 0) continue;
    pages[batch.sequence_of[row] * batch.pages_width + batch.positions[row] / kStrip] = used++;
  }
  batch.pages = pages;
  layer.shelf_bytes = kShelf * layer.bytes();
  layer.base = p.scratch().get<std::byte>(divide_up(used, kShelf) * layer.shelf_bytes);
  p.device().kernels.attend(p.device().pool, batch, layer, spec, q, k, v, out);
}

}  // namespace

void embed(Program& p, Label label, Tensor out, MatrixPtr table, float scale,
           std::optional<int> first) {
  const Arguments arguments(p, label, {out});
  arguments.per_token();
  arguments.matrix(table, table->outputs, out.width);
  arguments.expect(first.value_or(0) >= 0, "a shard cannot start before the first token");
  p.require([=](const Batch& batch) {
    check_indices(batch.tokens, 0, first ? INT32_MAX : table->outputs, "token");
    check(batch.embedded_rows.empty() || batch.embeddings.width == size_t(out.width),
          "embeddings have a width of ", batch.embeddings.width, ", not ", out.width);
  });
  p.append("embed", label, [=, &p] {
    const Batch& batch = p.batch();
    p.device().kernels.embed(p.device().pool, *table, batch.tokens.data(), -first.value_or(0),
                             scale, p.view(out));
    for (size_t i = 0; i < batch.embedded_rows.size(); ++i) {
      float* to = p.view(out).row(batch.embedded_rows[i]);
      if (first.value_or(0) == 0) {
        std::copy_n(batch.embeddings.data + i * out.width, out.width, to);
      } else {
        std::fill_n(to, out.width, 0.0f);
      }
    }
  });
}

void embed_positions(Program& p, Label label, Tensor out, MatrixPtr table, int offset) {
  const Arguments arguments(p, label, {out});
  arguments.per_token();
  arguments.matrix(table, table->outputs, out.width);
  p.require([=](const Batch& batch) {
    check_indices(batch.positions, -int64_t(offset), int64_t(table->outputs) - offset, "position");
  });
  p.append("embed", label, [=, &p] {
    p.device().kernels.embed(p.device().pool, *table, p.batch().positions.data(), offset, 1,
                             p.view(out));
  });
}

void input(Program& p, Label label, Tensor out, size_t index) {
  Arguments(p, label, {out}).per_token();
  p.require([=](const Batch& batch) {
    check(index < batch.inputs.size() && batch.inputs[index].rows == size_t(batch.rows()) &&
              batch.inputs[index].width == size_t(out.width),
          "input ", index, " must be [", batch.rows(), ", ", out.width, "]");
  });
  p.append("copy", label, [=, &p] {
    for (size_t row = 0; row < size_t(p.batch().rows()); ++row) {
      std::copy_n(p.batch().inputs[index].data + row * out.width, out.width, p.view(out).row(row));
    }
  });
}

void select_outputs(Program& p, Label label, Tensor out, Tensor x) {
  Arguments(p, label, {x}).per_token();
  Arguments(p, label, {out}).width(out, x.width, "the result");
  check(out.selected && out.merged == 1, label, ": the result must hold the outputs");
  p.append("copy", label, [=, &p] {
    for (size_t i = 0; i < p.batch().outputs.size(); ++i) {
      std::copy_n(p.view(x).row(p.batch().outputs[i]), x.width, p.view(out).row(i));
    }
  });
}

void merge_rows(Program& p, Label label, Tensor out, Tensor x) {
  p.use(x);
  const int factor = Arguments(p, label, {out}).parts(out, x.width, "the result");
  check(out.selected == x.selected && out.merged == x.merged * factor, label,
        ": the result must hold the merged rows");
  p.require([=](const Batch& batch) {
    const size_t rows = x.selected ? batch.outputs.size() : batch.tokens.size();
    check(rows % out.merged == 0, rows, " rows cannot be merged ", out.merged, " at a time");
  });
  p.append("copy", label, [=, &p] {
    const View from = p.view(x);
    for (int row = 0; row < from.rows; ++row) {
      std::copy_n(from.row(row), x.width, p.view(out).row(row / factor) + row % factor * x.width);
    }
  });
}

void join_heads(Program& p, Label label, Tensor out, Tensor a, Tensor b, int heads) {
  const Arguments arguments(p, label, {out, a, b});
  const int a_width = arguments.parts(a, heads, "the latent part");
  const int b_width = arguments.parts(b, heads, "the rope part");
  arguments.width(out, a.width + b.width, "the result");
  p.append("copy", label, [=, &p] {
    p.device().pool.run(p.view(out).rows, [&](size_t row) {
      float* to = p.view(out).row(row);
      for (int head = 0; head < heads; ++head) {
        to = std::copy_n(p.view(a).row(row) + head * a_width, a_width, to);
        to = std::copy_n(p.view(b).row(row) + head * b_width, b_width, to);
      }
    });
  });
}

void exchange(Program& p, Label label, std::optional<Tensor> out, std::optional<Tensor> x,
              std::function<void(View x, View out)> call) {
  if (out) p.use(*out);
  if (x) p.use(*x);
  p.append("exchange", label,
           [=, &p] { call(x ? p.view(*x) : View(), out ? p.view(*out) : View()); });
}

void linear(Program& p, Label label, std::vector<LinearPart> parts) {
  check(!parts.empty(), label, ": there is nothing to multiply");
  for (const LinearPart& part : parts) {
    const Arguments arguments(p, label,
                              {part.out, part.x, parts[0].x, part.residual.value_or(part.out)});
    arguments.matrix(part.matrix, part.out.width, part.x.width);
    if (part.up) arguments.matrix(part.up, part.out.width, part.x.width);
    arguments.vector(part.bias, part.out.width, "the bias");
    arguments.vector(part.up_bias, part.out.width, "the bias");
    arguments.width(part.residual.value_or(part.out), part.out.width, "the residual");
  }
  std::vector<const Matrix*> matrices;
  for (const LinearPart& part : parts) matrices.push_back(part.matrix.get());
  const size_t place = p.list_product(std::move(matrices));
  p.append("linear", label, [=, &p, products = std::vector<Product>()]() mutable {
    p.expect_product_after(place);
    products.clear();
    for (const LinearPart& part : parts) {
      products.push_back({p.view(part.x),
                          p.view(part.out),
                          {part.matrix.get(), values_of(part.bias)},
                          {part.up.get(), values_of(part.up_bias)},
                          part.activation,
                          part.residual ? p.view(*part.residual) : View()});
    }
    if (parts[0].x.merged == 1) {
      p.adapters_of(parts[0].x).attach(p.device().kernels, p.device().pool, products);
    }
    p.device().kernels.multiply(p.device().pool, products, p.device().exact);
  });
}

void experts(Program& p, Label label, Tensor out, Tensor x, Tensor logits, Router router,
             VectorPtr bias, std::vector<std::optional<ExpertPart>> parts, Activation activation) {
  const Arguments arguments(p, label, {out, x, logits});
  arguments.width(out, x.width, "the result");
  arguments.width(logits, int64_t(parts.size()), "the router's logits");
  arguments.vector(bias, parts.size(), "the router's bias");
  const int group_size = arguments.parts(logits, router.groups, "the router");
  arguments.expect(router.top_groups >= 1 && router.top_groups <= router.groups &&
                       router.top_k >= 1 && router.top_k <= router.top_groups * group_size,
                   "it cannot choose ", router.top_k, " experts from ", router.top_groups, " of ",
                   router.groups, " groups of ", group_size);
  std::vector<Expert> all;
  int hidden = 0;
  for (const std::optional<ExpertPart>& part : parts) {
    Expert& expert = all.emplace_back();
    if (!part) continue;
    if (hidden == 0) hidden = part->gate->outputs;
    arguments.matrix(part->gate, hidden, x.width);
    arguments.matrix(part->up, hidden, x.width);
    arguments.matrix(part->down, x.width, hidden);
    expert = {part->gate.get(), part->up.get(), part->down.get()};
  }
  p.append("experts", label, [=, &p]() mutable {
    router.bias = values_of(bias);
    p.device().kernels.experts(p.device().pool, p.view(x), p.view(logits), router, all, activation,
                               p.device().exact, p.view(out));
  });
}

void norm(Program& p, Label label, Tensor out, Tensor x, VectorPtr weight, VectorPtr bias,
          float eps) {
  const Arguments arguments(p, label, {out, x});
  arguments.width(out, x.width, "the result");
  arguments.parts(x, int64_t(weight->size), "the input");
  p.use(weight);
  arguments.vector(bias, weight->size, "the bias");
  p.append("norm", label, [=, &p] {
    p.device().kernels.norm(p.device().pool, p.view(x), values_of(weight), values_of(bias),
                            int(weight->size), eps, p.view(out));
  });
}

void add(Program& p, Label label, Tensor out, Tensor a, Tensor b) {
  const Arguments arguments(p, label, {out, a, b});
  arguments.width(b, a.width, "the second input");
  arguments.width(out, a.width, "the result");
  p.append("elementwise", label,
           [=, &p] { p.device().kernels.add(p.device().pool, p.view(a), p.view(b), p.view(out)); });
}

void gate(Program& p, Label label, Tensor out, Tensor x, Tensor gates, Activation activation) {
  const Arguments arguments(p, label, {out, x, gates});
  if (gates.width != 1) arguments.width(gates, x.width, "the gate");
  arguments.width(out, x.width, "the result");
  p.append("elementwise", label, [=, &p] {
    p.device().kernels.gate(p.device().pool, p.view(x), p.view(gates), activation, p.view(out));
  });
}

void rope_angles(Program& p, Label label, Tensor out, std::vector<float> frequencies,
                 std::vector<int32_t> axes, float scale) {
  const Arguments arguments(p, label, {out});
  const size_t half = frequencies.size();
  arguments.per_token();
  arguments.width(out, int64_t(2 * half), "the result");
  arguments.expect(axes.size() == half, "it has ", axes.size(), " axes for ", half, " frequencies");
  check_indices(axes, 0, 3, "rope axis");
  p.append("rope", label, [=, &p] {
    const Batch& batch = p.batch();
    p.device().pool.run(batch.rows(), [&](size_t row) {
      float* to = p.view(out).row(row);
      for (size_t i = 0; i < half; ++i) {
        const int32_t position = batch.rope_positions.empty()
                                     ? batch.positions[row]
                                     : batch.rope_positions[axes[i] * batch.rows() + row];
        // Rounded to a float, as it was when the model was trained.
        const float angle = float(position) * frequencies[i];
        to[i] = std::cos(angle) * scale;
        to[half + i] = std::sin(angle) * scale;
      }
    });
  });
}

void rope(Program& p, Label label, Tensor out, Tensor x, Tensor angles, int head_dim,
          bool interleaved) {
  const Arguments arguments(p, label, {out, x, angles});
  arguments.width(out, x.width, "the result");
  arguments.parts(x, head_dim, "the input");
  arguments.expect(angles.width % 2 == 0 && angles.width <= head_dim, "it cannot turn ",
                   angles.width, " columns of a head of ", head_dim);
  p.append("rope", label, [=, &p] {
    p.device().kernels.rope(p.device().pool, p.view(x), p.view(angles), head_dim, interleaved,
                            p.view(out));
  });
}

void attention(Program& p, Label label, Tensor out, Tensor q, Tensor k, std::optional<Tensor> v,
               Attention spec) {
  const Arguments arguments(p, label, {out, q, k, v.value_or(k)});
  arguments.per_token();
  const int key_dim = arguments.parts(q, spec.heads, "q");
  const int value_dim = arguments.parts(out, spec.heads, "the result");
  arguments.expect(spec.kv_heads >= 1 && spec.heads % spec.kv_heads == 0, spec.heads,
                   " heads cannot share ", spec.kv_heads, " KV heads");
  arguments.expect(spec.window >= 0 && (spec.causal || spec.window == 0),
                   "it cannot have a window of ", spec.window);
  arguments.width(k, int64_t(spec.kv_heads) * key_dim, "k");
  if (v) arguments.width(*v, int64_t(spec.kv_heads) * value_dim, "v");
  arguments.expect(v ? value_dim == key_dim : value_dim <= key_dim, "values of ", value_dim,
                   " do not suit keys of ", key_dim);

  const Cache& cache = p.device().cache;
  PagedLayer layer{spec.causal ? cache.type : CacheType::float32,
                   spec.causal ? cache.page_size : kStrip,
                   spec.kv_heads,
                   key_dim,
                   value_dim,
                   !v};
  const size_t offset = spec.causal ? p.declare_pages(layer.bytes()) : 0;
  p.append("attention", label, [=, &p, &cache]() mutable {
    const View values = v ? p.view(*v) : View();
    if (!spec.causal) {
      return attend_densely(p, layer, spec, p.view(q), p.view(k), values, p.view(out));
    }
    layer.base = cache.pages.data() + kShelf * offset;
    layer.shelf_bytes = kShelf * cache.pages.entry_bytes();
    p.device().kernels.attend(p.device().pool, p.batch(), layer, spec, p.view(q), p.view(k), values,
                              p.view(out));
  });
}

void causal_conv(Program& p, Label label, Tensor out, Tensor x, VectorPtr weight) {
  const Arguments arguments(p, label, {out, x});
  arguments.per_token();
  arguments.width(out, x.width, "the result");
  const int taps = std::max(1, int(weight->size / x.width));
  arguments.vector(weight, size_t(taps) * x.width, "the weight");
  const size_t offset = p.declare_state(std::max(1, taps - 1) * x.width * sizeof(float));
  p.append("convolution", label, [=, &p] {
    p.device().kernels.causal_conv(p.device().pool, p.batch(), state_layer(p, offset), p.view(x),
                                   values_of(weight), taps, p.view(out));
  });
}

void gated_delta(Program& p, Label label, Tensor out, Tensor q, Tensor k, Tensor v, Tensor a,
                 Tensor b, int key_heads, VectorPtr a_log, VectorPtr dt_bias) {
  const Arguments arguments(p, label, {out, q, k, v, a, b});
  arguments.per_token();
  const int heads = a.width;
  const int key_dim = arguments.parts(q, key_heads, "q");
  const int value_dim = arguments.parts(v, heads, "v");
  arguments.parts(a, key_heads, "a");
  arguments.width(k, q.width, "k");
  arguments.width(b, heads, "b");
  arguments.width(out, v.width, "the result");
  arguments.vector(a_log, heads, "a_log");
  arguments.vector(dt_bias, heads, "dt_bias");
  const size_t offset =
      p.declare_state(size_t(heads) * key_dim * round_up(value_dim, kPanel) * sizeof(float));
  p.append("delta_rule", label, [=, &p] {
    const DeltaRule rule{key_heads,         heads, key_dim, value_dim, values_of(a_log),
                         values_of(dt_bias)};
    p.device().kernels.gated_delta(p.device().pool, p.batch(), state_layer(p, offset), rule,
                                   p.view(q), p.view(k), p.view(v), p.view(a), p.view(b),
                                   p.view(out));
  });
}

}  // namespace selfright::operations
