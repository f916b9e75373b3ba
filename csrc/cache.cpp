#include "cache.h"

#include <algorithm>
#include <cstring>
#include <tuple>

namespace selfright {

size_t Pool::declare(size_t bytes, int table) {
  check(!region_, "a layer was declared after the cache was allocated");
  const size_t offset = declared_[table];
  declared_[table] += round_up(bytes, kCacheLine);
  return offset;
}

// An odd number of cache lines: with an even stride, one layer's pages would crowd into a few sets
// of the CPU's caches.
size_t Pool::entry_bytes() const {
  size_t most = 0;
  for (const auto& [table, bytes] : declared_) most = std::max(most, bytes);
  return most ? most | kCacheLine : 0;
}

size_t Pool::allocate(int entries, int shelved, int file, size_t offset) {
  check(entries >= 0, "a cache cannot have ", entries, " entries");
  shelved_ = shelved;
  shelf_bytes_ = shelved * entry_bytes();
  const size_t bytes = divide_up(entries, shelved) * shelf_bytes_;
  region_ = std::make_unique<Region>(bytes);
  entries_ = entries;
  return file < 0 ? offset : region_->share(file, offset);
}

void Pool::prepare(int entry) const {
  region_->prepare(entry / shelved_ * shelf_bytes_, shelf_bytes_);
}

void Pool::claim(int entry, std::vector<std::byte*>& huge_pages) const {
  region_->claim(entry / shelved_ * shelf_bytes_, shelf_bytes_, huge_pages);
}

Cache::Cache(CacheType type_, int page_size_) : type(type_), page_size(page_size_) {
  check(page_size > 0 && page_size % kStrip == 0, "a page must hold a multiple of ", kStrip,
        " tokens, not ", page_size);
}

void Cache::declare(PagedLayer& layer, const std::string& name) {
  layer.type = type;
  layer.page_size = page_size;
  layer.latent = layer.value_dim == 0;
  if (const auto found = named_.find(name); found != named_.end()) {
    const PagedLayer& first = layers_[found->second];
    check(std::tie(first.kv_heads, first.key_dim, first.value_dim, first.table) ==
              std::tie(layer.kv_heads, layer.key_dim, layer.value_dim, layer.table),
          "two layers of cache have the name ", name, ", but not one shape and table");
    layer.offset = first.offset;
    return;
  }
  layer.offset = pages.declare(layer.bytes(), layer.table);
  // The pages of a shelf interleave strip by strip, which those of unlike tables cannot.
  for (const PagedLayer& other : layers_) {
    const bool alike = other.key_dim == layer.key_dim && other.value_dim == layer.value_dim;
    if (other.table != layer.table && !alike) shelf_bits_ = 0;
  }
  named_[name] = layers_.size();
  layers_.push_back(layer);
}

void Cache::allocate(int page_count, int state_count, int file, size_t offset) {
  states.allocate(state_count, 1, file, pages.allocate(page_count, 1 << shelf_bits_, file, offset));
}

void Cache::locate(PagedLayer& layer) const {
  layer.shelf_bits = shelf_bits_;
  layer.base = pages.data() + (layer.offset << shelf_bits_);
  layer.shelf_bytes = pages.entry_bytes() << shelf_bits_;
}

size_t Cache::content_bytes(int table) const {
  size_t bytes = 0;
  for (const PagedLayer& layer : layers_) {
    if (layer.table != table) continue;
    bytes += (layer.key_bytes() + layer.value_bytes() + layer.scale_bytes()) * layer.kv_heads;
  }
  return bytes * (page_size / kStrip);
}

template <class Visit>
void Cache::for_strips(int table, int page, int first_token, int end_token,
                       const Visit& visit) const {
  check(page >= 0 && page < pages.entries(), "there is no page ", page);
  check(first_token >= 0 && end_token <= page_size, "a page has no token ", first_token);
  pages.prepare(page);
  for (PagedLayer layer : layers_) {
    if (layer.table != table) continue;
    locate(layer);
    for (int head = 0; head < layer.kv_heads; ++head) {
      for (int token = first_token; token < end_token; token += kStrip) {
        visit(layer, layer.strip(&page, head, token));
      }
    }
  }
}

void Cache::read_page(int table, int page, std::byte* to) const {
  for_strips(table, page, 0, page_size, [&](const PagedLayer& layer, StripPlace strip) {
    to = std::copy_n(strip.keys, layer.key_bytes(), to);
    to = std::copy_n(strip.values, layer.value_bytes(), to);
    to = std::copy_n(reinterpret_cast<const std::byte*>(strip.scales), layer.scale_bytes(), to);
  });
}

void Cache::write_page(int table, int page, const std::byte* from) {
  const auto fill = [&](void* to, size_t bytes) {
    std::memcpy(to, from, bytes);
    from += bytes;
  };
  for_strips(table, page, 0, page_size, [&](const PagedLayer& layer, StripPlace strip) {
    fill(strip.keys, layer.key_bytes());
    fill(strip.values, layer.value_bytes());
    fill(strip.scales, layer.scale_bytes());
  });
}

namespace {

// Column `slot` of a [rows][kStrip] array.
template <size_t kBytes>
std::byte* copy_column(const void* array, size_t rows, int slot, std::byte* to) {
  const std::byte* from = static_cast<const std::byte*>(array) + slot * kBytes;
  for (size_t row = 0; row < rows; ++row) {
    std::memcpy(to + row * kBytes, from + row * kStrip * kBytes, kBytes);
  }
  return to + rows * kBytes;
}

}  // namespace

void Cache::read_token(int table, int page, int token, std::byte* to) const {
  const int slot = token % kStrip;
  for_strips(table, page, token, token + 1, [&](const PagedLayer& layer, StripPlace strip) {
    const size_t element = layer.element_bytes(), row = layer.value_bytes() / kStrip;
    const auto copy = element == 4   ? copy_column<4>
                      : element == 2 ? copy_column<2>
                                     : copy_column<1>;
    to = copy(strip.keys, layer.latent ? 0 : layer.key_dim, slot, to);
    to = std::copy_n(strip.values + slot * row, row, to);
    to = copy_column<sizeof(float)>(strip.scales, layer.scale_bytes() ? 2 : 0, slot, to);
  });
}

}  // namespace selfright
