// Operations on one row at a time.
#include <cmath>

#include "kernels/tiles.h"
#include "operation.h"
#include "simd/math.h"

namespace selfright::SELFRIGHT_ISA {

// Each `size` columns alone. Without a bias, it leaves the mean in.
void normalize_runs(Step& step, View x, int size, std::span<const float> weight, const float* bias,
                    float eps, View out) {
  for_rows(step.pool, x.rows, x.width, [&](int row) {
    for (int first = 0; first < x.width; first += size) {
      const float* from = x.row(row) + first;
      float* to = out.row(row) + first;
      const float* gains = weight.data() + first % int(weight.size());
      const auto add = [&](Lanes lanes, F32 sum) INLINED { return sum + lanes.load(from); };
      const float mean = bias ? sum_over_row(size, add) / float(size) : 0;
      const float scale = 1 / std::sqrt(sum_of_squares(from, size, mean) / float(size) + eps);
      for_lanes(size, [&](Lanes lanes) INLINED {
        const F32 value = (lanes.load(from) - mean) * scale * lanes.load(gains);
        lanes.store(to, bias ? value + lanes.load(bias) : value);
      });
    }
  });
}

void layer_norm(Step& step, View x, std::span<const float> weight, const float* bias, float eps,
                View out) {
  normalize_runs(step, x, x.width, weight, bias, eps, out);
}
OPERATION(layer_norm);

void rms_norm(Step& step, View x, std::span<const float> weight, float eps, int run, View out) {
  normalize_runs(step, x, run ? run : int(weight.size()), weight, nullptr, eps, out);
}
OPERATION(rms_norm);

void add(Step& step, View a, View b, View out) {
  for_rows(step.pool, a.rows, a.width, [&](int row) {
    for_lanes(a.width, [&](Lanes lanes) INLINED {
      lanes.store(out.row(row), lanes.load(a.row(row)) + lanes.load(b.row(row)));
    });
  });
}
OPERATION(add);

void gate(Step& step, View x, View gates, Activation activation, View out) {
  const bool each = gates.width == x.width;
  const int run = each ? x.width : x.width / gates.width;
  for_rows(step.pool, x.rows, x.width, [&](int row) {
    const float* from = gates.row(row);
    for (int first = 0; first < x.width; first += run) {
      const F32 shared = activate(splat(from[first / run]), activation);
      for_lanes(run, [&](Lanes lanes) INLINED {
        const F32 factor = each ? activate(lanes.load(from), activation) : shared;
        lanes.store(out.row(row) + first, lanes.load(x.row(row) + first) * factor);
      });
    }
  });
}
OPERATION(gate);

struct Rope {
  auto fields() { return std::tie(frequencies, scale, axes); }

  std::vector<float> frequencies;
  float scale;
  std::vector<int> axes;
};

void rope_angles(Step& step, const Rope& rope, View out) {
  const Batch& batch = step.batch;
  const size_t half = rope.frequencies.size();
  step.pool.run(out.rows, [&](size_t row) {
    float* to = out.row(row);
    for (size_t i = 0; i < half; ++i) {
      const int axis = rope.axes.empty() ? 0 : rope.axes[i];
      const int32_t position = batch.rope_positions.empty()
                                   ? batch.positions[row]
                                   : batch.rope_positions[axis * out.rows + row];
      // Rounded to a float, as it was when the model was trained.
      const float angle = float(position) * rope.frequencies[i];
      to[i] = std::cos(angle) * rope.scale;
      to[half + i] = std::sin(angle) * rope.scale;
    }
  });
}
OPERATION(rope_angles);

void rope(Step& step, View x, View angles, int head_dim, bool interleaved, View out) {
  const int half = angles.width / 2;
  for_rows(step.pool, x.rows, x.width, [&](int row) {
    const float* cos = angles.row(row);
    const float* sin = cos + half;
    for (int first = 0; first < x.width; first += head_dim) {
      const float* from = x.row(row) + first;
      float* to = out.row(row) + first;
      if (interleaved) {
        for (int i = 0; i < half; ++i) {
          const float a = from[2 * i], b = from[2 * i + 1];
          to[2 * i] = a * cos[i] - b * sin[i];
          to[2 * i + 1] = b * cos[i] + a * sin[i];
        }
      } else {
        for_lanes(half, [&](Lanes lanes) INLINED {
          const F32 a = lanes.load(from), b = lanes.load(from + half);
          const F32 c = lanes.load(cos), s = lanes.load(sin);
          lanes.store(to, a * c - b * s);
          lanes.store(to + half, b * c + a * s);
        });
      }
      std::copy(from + 2 * half, from + head_dim, to + 2 * half);
    }
  });
}
OPERATION(rope);

}  // namespace selfright::SELFRIGHT_ISA
