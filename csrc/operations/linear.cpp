// The linear layers, each as products for kernels/multiply.h.
#include "operation.h"

namespace selfright::SELFRIGHT_ISA {

void linear(Step& step, View x, Projection layer, Activation activation, View residual, View out) {
  Product product{x, out, layer, {}, activation, residual};
  step.project({&product, 1});
}
OPERATION(linear);

void linears(Step& step, View x, const std::vector<Projection>& layers,
             const std::vector<View>& outs) {
  std::vector<Product> products(layers.size());
  for (size_t i = 0; i < layers.size(); ++i) products[i] = {x, outs[i], layers[i]};
  step.project(products);
}
OPERATION(linears);

void head_linear(Step& step, View x, const std::vector<const Matrix*>& matrices, View out) {
  const int inputs = matrices[0]->inputs, outputs = matrices[0]->outputs;
  std::vector<Product> products(matrices.size());
  for (int h = 0; h < int(matrices.size()); ++h) {
    products[h] = {x.columns(h * inputs, inputs), out.columns(h * outputs, outputs), {matrices[h]}};
  }
  step.project(products);
}
OPERATION(head_linear);

void gated_linear(Step& step, View x, Projection gate, Projection up, Activation activation,
                  View out) {
  Product product{x, out, gate, up, activation};
  step.project({&product, 1});
}
OPERATION(gated_linear);

}  // namespace selfright::SELFRIGHT_ISA
