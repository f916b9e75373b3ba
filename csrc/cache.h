// The two pools that outlive a step: pages of keys and values, and slots of recurrent state.
//
// A shelf of pages, or a slot, holds all layers side by side, so the memory in use is one run from
// the start.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "check.h"
#include "memory.h"

namespace selfright {

enum class CacheType { float32, float16, int8 };

// A strip is 16 consecutive tokens of one head: keys as [key_dim][16], so that a lane scores a
// token; values as [16][padded value_dim], so that a lane owns an output; and for int8, 16 key
// scales and 16 value scales. A latent layer has no keys: its rows serve as both.
constexpr int kStrip = 16;

// Pages are stored in shelves of this many, as [layer][head][keys, values, scales][page]. A
// prompt's pages are mostly consecutive, so each pass reads runs long enough for the CPU to stream.
constexpr int kShelf = 8;

struct StripPlace {
  std::byte* keys;
  std::byte* values;
  float* scales;
};

struct PagedLayer {
  size_t element_bytes() const {
    return type == CacheType::float32 ? 4 : type == CacheType::float16 ? 2 : 1;
  }
  int row_width() const { return round_up(latent ? key_dim : value_dim, kStrip); }
  size_t key_bytes() const { return latent ? 0 : element_bytes() * kStrip * key_dim; }
  size_t value_bytes() const { return element_bytes() * kStrip * row_width(); }
  size_t scale_bytes() const { return type == CacheType::int8 ? 2 * kStrip * sizeof(float) : 0; }
  size_t strip_bytes() const {
    return round_up(key_bytes() + value_bytes() + scale_bytes(), kCacheLine);
  }
  size_t bytes() const { return strip_bytes() * kv_heads * (page_size / kStrip); }

  const int32_t* pages_of(int sequence) const { return page_table + sequence * table_width; }

  // The strip that holds `position`, in the sequence whose page list is `pages`.
  StripPlace strip(const int32_t* pages, int head, int position) const {
    const size_t page = pages[position / page_size];
    const size_t strips = size_t(kShelf) * (page_size / kStrip);  // of one head, in one shelf
    const size_t index = page % kShelf * (page_size / kStrip) + position % page_size / kStrip;
    std::byte* keys = base + page / kShelf * shelf_bytes + head * strips * strip_bytes();
    std::byte* values = keys + strips * key_bytes();
    std::byte* scales = values + strips * value_bytes();
    values += index * value_bytes();
    return {latent ? values : keys + index * key_bytes(), values,
            reinterpret_cast<float*>(scales + index * scale_bytes())};
  }

  CacheType type;
  int page_size;
  int kv_heads;
  int key_dim;
  int value_dim;
  int window;  // a token sees itself and the window - 1 before it; 0 for none
  bool latent;
  std::byte* base = nullptr;  // of this layer in the first shelf
  size_t shelf_bytes = 0;
  // [sequences][table_width]. Kernels look here and not in the batch, so layers need not share one.
  const int32_t* page_table = nullptr;
  size_t table_width = 0;
};

struct StateLayer {
  float* slot(int index) const { return reinterpret_cast<float*>(base + index * slot_bytes); }

  std::byte* base;
  size_t slot_bytes;
};

// Equal entries, of which each layer declares its part before any is allocated.
class Pool {
 public:
  explicit Pool(int shelved) : shelved_(shelved) {}

  // Returns the part's offset in every entry.
  size_t declare(size_t bytes) {
    check(!region_, "a layer was declared after the cache was allocated");
    const size_t offset = declared_;
    declared_ += round_up(bytes, kCacheLine);
    return offset;
  }

  // An odd number of cache lines: with an even stride, one layer's pages would crowd into a few
  // sets of the CPU's caches.
  size_t entry_bytes() const { return declared_ ? declared_ | kCacheLine : 0; }

  void allocate(int entries) {
    check(entries >= 0, "a cache cannot have ", entries, " entries");
    region_ = std::make_unique<Region>(round_up<size_t>(entries, shelved_) * entry_bytes());
    entries_ = entries;
  }

  int entries() const { return entries_; }
  std::byte* data() const { return region_->data(); }

 private:
  const int shelved_;  // entries that are stored together
  size_t declared_ = 0;
  int entries_ = 0;
  std::unique_ptr<Region> region_;
};

struct Cache {
  Cache(CacheType type_, int page_size_) : type(type_), page_size(page_size_) {
    check(page_size > 0 && page_size % kStrip == 0, "a page must hold a multiple of ", kStrip,
          " tokens, not ", page_size);
  }

  const CacheType type;
  const int page_size;
  Pool pages{kShelf};
  Pool states{1};
};

}  // namespace selfright
