#include "adapters.h"

#include <algorithm>

namespace selfright {

void AdapterRows::group(std::span<const int32_t> slots) {
  rows_by_slot_.clear();
  for (size_t row = 0; row < slots.size(); ++row) {
    if (slots[row] >= 0) rows_by_slot_[slots[row]].push_back(int(row));
  }
}

View AdapterRows::room(int rows, int width) {
  if (buffers_used_ == buffers_.size()) buffers_.emplace_back();
  return View::in(buffers_[buffers_used_++], rows, width);
}

void AdapterRows::attach(const Kernels& kernels, ThreadPool& pool, std::span<Product> products) {
  if (rows_by_slot_.empty()) return;
  buffers_used_ = 0;
  updates_.clear();
  std::map<std::pair<const float*, int>, View> gathered;
  const auto rows_of = [&](View x, int slot, const std::vector<int>& rows) {
    if (size_t(rows.back() - rows.front() + 1) == rows.size()) {
      return x.slice(rows.front(), int(rows.size()));
    }
    View& copy = gathered[{x.data, slot}];
    if (!copy.data) {
      copy = room(int(rows.size()), x.width);
      for (size_t i = 0; i < rows.size(); ++i) std::copy_n(x.row(rows[i]), x.width, copy.row(i));
    }
    return copy;
  };

  std::vector<Product> narrowings;
  for (Product& product : products) {
    for (Projection* projection : {&product.first, &product.up}) {
      if (!projection->matrix) continue;
      std::vector<Update>& updates = updates_.emplace_back();
      for (const auto& [slot, rows] : rows_by_slot_) {
        const Matrix::Adapter* adapter = projection->matrix->adapter(slot);
        if (!adapter) continue;
        const View narrow = room(int(rows.size()), adapter->down->outputs);
        narrowings.push_back({rows_of(product.x, slot, rows), narrow, {adapter->down.get()}});
        updates.push_back({rows, narrow, adapter->up.get()});
      }
      projection->updates = updates;
    }
  }
  kernels.multiply(pool, narrowings, true);
}

}  // namespace selfright
