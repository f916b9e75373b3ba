// Operations that change how large a row's values are.
#include <cmath>

#include "kernels/tiles.h"
#include "operation.h"
#include "simd/math.h"

namespace selfright::SELFRIGHT_ISA {

template <class FactorOf>
void scale_rows(ThreadPool& pool, View x, View out, FactorOf factor_of) {
  for_rows(pool, x.rows, x.width, [&](int row) {
    const float factor = factor_of(row);
    for_lanes(x.width, [&](Lanes lanes) INLINED {
      lanes.store(out.row(row), lanes.load(x.row(row)) * factor);
    });
  });
}

void scale(Step& step, View x, const float* factor, View out) {
  scale_rows(step.pool, x, out, [&](int) { return *factor; });
}
OPERATION(scale);

void scale_by_position(Step& step, View x, float growth, int period, int offset, View out) {
  scale_rows(step.pool, x, out, [&](int row) {
    const int periods = (step.batch.positions[row] + offset) / period;
    return 1 + growth * std::log1p(float(periods));
  });
}
OPERATION(scale_by_position);

void clip(Step& step, View x, const float* low, const float* high, View out) {
  const F32 least = splat(*low), most = splat(*high);
  for_rows(step.pool, x.rows, x.width, [&](int row) {
    for_lanes(x.width, [&](Lanes lanes) INLINED {
      const F32 value = lanes.load(x.row(row));
      const F32 raised = value < least ? least : value;
      lanes.store(out.row(row), raised > most ? most : raised);
    });
  });
}
OPERATION(clip);

void soft_cap(Step& step, View x, float limit, View out) {
  for_rows(step.pool, x.rows, x.width, [&](int row) {
    for_lanes(x.width, [&](Lanes lanes) INLINED {
      const F32 half = sigmoid(lanes.load(x.row(row)) * (2 / limit)) - 0.5f;
      lanes.store(out.row(row), half * (2 * limit));
    });
  });
}
OPERATION(soft_cap);

}  // namespace selfright::SELFRIGHT_ISA
