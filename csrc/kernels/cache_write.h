// Stores new keys and values in their strips (see cache.h), at the cache's precision.
#pragma once

#include "kernels/prefetch.h"

namespace selfright::SELFRIGHT_ISA {

// `Cached` is float, uint16_t for float16, or int8_t.
template <class Cached>
INLINE F32 load_cached(const Cached* from) {
  if constexpr (sizeof(Cached) == 4) return load(from);
  if constexpr (sizeof(Cached) == 2) return load_halves(from);
  return load_bytes(from);
}

// Calls body with a value of the type that the layer's elements have.
template <class Body>
void with_cached(const PagedLayer& layer, Body body) {
  if (layer.type == CacheType::float32) return body(float());
  if (layer.type == CacheType::float16) return body(uint16_t());
  body(int8_t());
}

// Fills `out` to a whole number of vectors, with zeros. Returns the scale that int8 values need.
template <class Cached>
float narrow(const float* x, int size, Cached* out) {
  float scale = 1;
  if constexpr (sizeof(Cached) == 1) {
    F32 largest = {};
    for_lanes(size, [&](Lanes lanes) INLINED { largest = max_abs(largest, lanes.load(x)); });
    scale = across_lanes(largest, [](F32 a, F32 b) { return max_abs(a, b); })[0] / 127;
  }
  for_lanes(size, [&](Lanes lanes) INLINED {
    const F32 value = lanes.load(x);
    if constexpr (sizeof(Cached) == 4) {
      store(out + lanes.index, value);
    } else if constexpr (sizeof(Cached) == 2) {
      store_halves(out + lanes.index, min(splat(65504), max(splat(-65504), value)));
    } else {
      store_bytes(out + lanes.index, scale > 1e-30f ? round_to_int(value / scale) : I32{});
    }
  });
  return scale;
}

template <class Cached>
INLINE void write_row(const Batch& batch, const PagedLayer& layer, View k, View v, int row,
                      int head) {
  static thread_local Scratch scratch;
  const int key_dim = layer.key_dim;
  Cached* key = scratch.get<Cached>(round_up(key_dim, kLanes));
  const int position = batch.positions[row];
  const int slot = position % kStrip;
  const StripPlace strip = layer.strip(layer.pages_of(batch.sequence_of[row]), head, position);
  Cached* value = reinterpret_cast<Cached*>(strip.values) + slot * layer.row_width();
  const float key_scale = narrow(k.row(row) + head * key_dim, key_dim, layer.latent ? value : key);
  float value_scale = key_scale;
  if (!layer.latent) {
    Cached* keys = reinterpret_cast<Cached*>(strip.keys) + slot;
    for (int d = 0; d < key_dim; ++d) keys[d * kStrip] = key[d];
    value_scale = narrow(v.row(row) + head * layer.value_dim, layer.value_dim, value);
  }
  if constexpr (sizeof(Cached) == 1) {
    strip.scales[slot] = key_scale;
    strip.scales[kStrip + slot] = value_scale;
  }
}

// What write_row is to touch. A key is a column of its strip, so it takes all of the strip's lines.
INLINE void prefetch_for_write(const Batch& batch, const PagedLayer& layer, int row, int head) {
  const int position = batch.positions[row];
  const StripPlace strip = layer.strip(layer.pages_of(batch.sequence_of[row]), head, position);
  const int value_floats = int(layer.value_bytes() / kStrip / sizeof(float));
  prefetch_floats<true>(reinterpret_cast<float*>(strip.keys),
                        int(layer.key_bytes() / sizeof(float)));
  prefetch_floats<true>(reinterpret_cast<float*>(strip.values) + position % kStrip * value_floats,
                        value_floats);
}

INLINE void prefetch_head(const PagedLayer& layer, View k, View v, int row, int head) {
  prefetch_floats(k.row(row) + head * layer.key_dim, layer.key_dim);
  if (v.data) prefetch_floats(v.row(row) + head * layer.value_dim, layer.value_dim);
}

template <class Cached>
void write_rows(ThreadPool& pool, const Batch& batch, const PagedLayer& layer, View k, View v) {
  const int chunks = divide_up(batch.rows(), kStrip);
  pool.run(size_t(chunks) * layer.kv_heads, [&](size_t task) {
    const int first = int(task / layer.kv_heads) * kStrip, head = int(task % layer.kv_heads);
    // The thread's next task is probably the next head of these rows, or the first of the next.
    const int next_head = (head + 1) % layer.kv_heads, rows_ahead = next_head ? 0 : kStrip;
    for (int row = first; row < std::min(first + kStrip, batch.rows()); ++row) {
      if (row + rows_ahead < batch.rows()) prefetch_head(layer, k, v, row + rows_ahead, next_head);
      write_row<Cached>(batch, layer, k, v, row, head);
    }
  });
}

}  // namespace selfright::SELFRIGHT_ISA
