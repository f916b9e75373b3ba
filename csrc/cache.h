// The two pools that outlive a step: pages of keys and values, and slots of recurrent state.
//
// A shelf of pages holds all the layers of a page table side by side, and a slot all the states, so
// the memory in use is one run from the start.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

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
constexpr int kShelfBits = 3;
constexpr int kShelf = 1 << kShelfBits;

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
    const size_t strips = size_t(page_size / kStrip) << shelf_bits;  // of one head, in one shelf
    const size_t shelf = page >> shelf_bits;
    const size_t index =
        (page - (shelf << shelf_bits)) * (page_size / kStrip) + position % page_size / kStrip;
    std::byte* keys = base + shelf * shelf_bytes + head * strips * strip_bytes();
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
  int shelf_bits = kShelfBits;
  int table = 0;
  size_t offset = 0;  // among its table's layers
  // [sequences][table_width]. Kernels look here and not in the batch, so layers need not share one.
  const int32_t* page_table = nullptr;
  size_t table_width = 0;
};

struct StateLayer {
  float* slot(int index) const { return reinterpret_cast<float*>(base + index * slot_bytes); }

  std::byte* base;
  size_t slot_bytes;
};

// Equal entries, of which each layer declares its part before any is allocated. An entry serves one
// table at a time, so the parts of different tables overlap.
class Pool {
 public:
  // Returns the part's offset in every entry.
  size_t declare(size_t bytes, int table = 0);
  size_t entry_bytes() const;

  // In the file from `offset` on, if there is one, and else in private memory. Returns its end.
  size_t allocate(int entries, int shelved, int file, size_t offset);
  // Call it before an entry is used.
  void prepare(int entry) const;
  // Or this, and Region::make_huge for each page that it adds.
  void claim(int entry, std::vector<std::byte*>& huge_pages) const;

  int entries() const { return entries_; }
  std::byte* data() const { return region_->data(); }

 private:
  std::map<int, size_t> declared_;  // by table
  size_t shelf_bytes_ = 0;
  int shelved_ = 1;  // entries that are stored together
  int entries_ = 0;
  std::unique_ptr<Region> region_;
};

class Cache {
 public:
  Cache(CacheType type_, int page_size_);

  // Gives `layer` a place: a new one, or that of the layer that already has this name.
  void declare(PagedLayer& layer, const std::string& name);
  void allocate(int page_count, int state_count, int file, size_t offset);
  // Points a declared layer at its memory.
  void locate(PagedLayer& layer) const;

  // A page's contents, apart from the others of its shelf. They have `page_size` equal parts, and
  // `read_token` gives one token's. Any thread may read, even while a step writes.
  size_t content_bytes(int table) const;
  void read_page(int table, int page, std::byte* to) const;
  void read_token(int table, int page, int token, std::byte* to) const;
  void write_page(int table, int page, const std::byte* from);

  const CacheType type;
  const int page_size;
  Pool pages;
  Pool states;

 private:
  template <class Visit>
  void for_strips(int table, int page, int first_token, int end_token, const Visit& visit) const;

  std::map<std::string, size_t> named_;  // an index into layers_
  std::vector<PagedLayer> layers_;
  int shelf_bits_ = kShelfBits;
};

}  // namespace selfright
