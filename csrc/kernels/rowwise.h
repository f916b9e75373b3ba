// Operations on one row at a time.
#pragma once

#include <cmath>

#include "simd/simd.h"

namespace selfright::SELFRIGHT_ISA {

inline float sum_of_squares(const float* x, int size, float mean = 0) {
  F32 squares = {};
  for_lanes(size, [&](Lanes lanes) INLINED {
    const F32 centred = lanes.present() ? lanes.load(x) - mean : F32{};
    squares = fma(centred, centred, squares);
  });
  return sum_of_lanes(squares);
}

inline void norm(ThreadPool& pool, View x, const float* weight, const float* bias, int size,
                 float eps, View out) {
  for_rows(pool, x.rows, x.width, [&](int row) {
    for (int first = 0; first < x.width; first += size) {
      const float* from = x.row(row) + first;
      float* to = out.row(row) + first;
      F32 sum = {};
      if (bias) for_lanes(size, [&](Lanes lanes) INLINED { sum += lanes.load(from); });
      const float mean = sum_of_lanes(sum) / float(size);
      const float scale = 1 / std::sqrt(sum_of_squares(from, size, mean) / float(size) + eps);
      for_lanes(size, [&](Lanes lanes) INLINED {
        const F32 value = (lanes.load(from) - mean) * scale * lanes.load(weight);
        lanes.store(to, bias ? value + lanes.load(bias) : value);
      });
    }
  });
}

inline void add(ThreadPool& pool, View a, View b, View out) {
  for_rows(pool, a.rows, a.width, [&](int row) {
    for_lanes(a.width, [&](Lanes lanes) INLINED {
      lanes.store(out.row(row), lanes.load(a.row(row)) + lanes.load(b.row(row)));
    });
  });
}

inline void gate(ThreadPool& pool, View x, View gates, Activation activation, View out) {
  for_rows(pool, x.rows, x.width, [&](int row) {
    const float* from = gates.row(row);
    const F32 whole_row = activate(splat(*from), activation);
    for_lanes(x.width, [&](Lanes lanes) INLINED {
      const F32 factor = gates.width == 1 ? whole_row : activate(lanes.load(from), activation);
      lanes.store(out.row(row), lanes.load(x.row(row)) * factor);
    });
  });
}

inline void rope(ThreadPool& pool, View x, View angles, int head_dim, bool interleaved, View out) {
  const int half = angles.width / 2;
  for_rows(pool, x.rows, x.width, [&](int row) {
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

}  // namespace selfright::SELFRIGHT_ISA
