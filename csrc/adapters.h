// LoRA: adds each row's own low-rank update to the products of a `linear` operation.
#pragma once

#include <deque>
#include <map>

#include "kernels.h"

namespace selfright {

// Rows are grouped by adapter, so a step reads each adapter once. A row's result still depends on
// nothing but that row.
class AdapterRows {
 public:
  // `slots` has each row's adapter, or -1.
  void group(std::span<const int32_t> slots);

  // Computes the narrow halves, and points the products at them until the next call.
  void attach(const Kernels& kernels, ThreadPool& pool, std::span<Product> products);

 private:
  View room(int rows, int width);

  std::map<int, std::vector<int>> rows_by_slot_;
  std::deque<Scratch> buffers_;
  size_t buffers_used_ = 0;
  std::deque<std::vector<Update>> updates_;
};

}  // namespace selfright
