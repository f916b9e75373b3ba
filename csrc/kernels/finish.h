// From a panel's sums to a product's results: bias, activation, gating and residual.
#pragma once

#include "kernels/tiles.h"
#include "simd/math.h"

namespace selfright::SELFRIGHT_ISA {

// `sums` and `up_sums` are [rows][32].
inline void finish_panel(const Product& product, int panel, int first_row, int rows,
                         const float* sums, const float* up_sums) {
  const int column = panel * kPanel;
  const Product p = product;  // a local copy is not reloaded after each store
  // Finishes kCount vectors together. place(i) is the row and the lanes of each.
  const auto finish = [&]<int kCount>(std::integral_constant<int, kCount>, Activation activation,
                                      auto place) INLINED {
    const auto biased = [&](int i, const float* from, const float* bias) INLINED {
      const auto [row, lanes] = place(i);
      const F32 sum = load(from + row * kPanel + lanes.index);
      return bias ? sum + lanes.load(bias + column) : sum;
    };
    F32 values[kCount];
    UNROLL for (int i = 0; i < kCount; ++i) values[i] = biased(i, sums, p.first.bias);
    activate_each(values, activation);
    UNROLL for (int i = 0; i < kCount; ++i) {
      const auto [row, lanes] = place(i);
      if (p.up.matrix) values[i] *= biased(i, up_sums, p.up.bias);
      if (p.residual.data) values[i] += lanes.load(p.residual.row(first_row + row) + column);
      lanes.store(p.out.row(first_row + row) + column, values[i]);
    }
  };
  const int width = std::min(kPanel, p.out.width - column);
  int row = 0;
  const auto finish_whole_rows = [&](Activation activation) INLINED {
    constexpr int kRows = divide_up(kStagedVectors, kPanelVectors);
    for (; width == kPanel && row + kRows <= rows; row += kRows) {
      finish(std::integral_constant<int, kRows * kPanelVectors>(), activation, [&](int i) INLINED {
        return std::pair(row + i / kPanelVectors, Lanes{i % kPanelVectors * kLanes, kLanes});
      });
    }
  };
  // The commonest activations get loops of their own.
  if (p.activation == Activation::none) {
    finish_whole_rows(Activation::none);
  } else if (p.activation == Activation::silu) {
    finish_whole_rows(Activation::silu);
  } else if (p.activation == Activation::gelu) {
    finish_whole_rows(Activation::gelu);
  } else {
    finish_whole_rows(p.activation);
  }
  for (; row < rows; ++row) {
    for_lanes(width, [&](Lanes lanes) INLINED {
      finish(std::integral_constant<int, 1>(), p.activation,
             [&](int) INLINED { return std::pair(row, lanes); });
    });
  }
}

}  // namespace selfright::SELFRIGHT_ISA
