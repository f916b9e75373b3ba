#include "operation.h"

#include <algorithm>
#include <climits>
#include <map>

namespace selfright {
namespace {

auto& registered_kernels() {
  static std::map<std::pair<const Kernels*, std::string>, Bind> kernels;
  return kernels;
}

}  // namespace

bool register_kernel(const Kernels& build, const char* name, Bind bind) {
  return registered_kernels().insert({{&build, name}, bind}).second;
}

Bind find_kernel(const Kernels& build, const std::string& name) {
  const auto found = registered_kernels().find({&build, name});
  check(found != registered_kernels().end(), "the operation ", name, " has no native kernel");
  return found->second;
}

void Vector::fill(std::span<const float> values) {
  check(values.size() == size_, "a vector of ", size_, " got ", values.size());
  std::copy(values.begin(), values.end(), values_.get());
  transposed_.clear();
  loaded_ = true;
}

const float* Vector::transposed(size_t rows) {
  if (transposed_.empty()) {
    const size_t columns = size_ / rows;
    transposed_.resize(size_);
    for (size_t i = 0; i < size_; ++i) transposed_[i % columns * rows + i / columns] = values_[i];
  }
  return transposed_.data();
}

template <class T>
const T& Binder::next() {
  const T* value = arguments_.empty() ? nullptr : std::get_if<T>(&arguments_.front());
  check(value != nullptr, label_, ": its kernel's parameters do not have the declared types");
  arguments_ = arguments_.subspan(1);
  return *value;
}

bool Binder::skip_none() {
  const bool none = !arguments_.empty() && std::holds_alternative<std::monostate>(arguments_[0]);
  arguments_ = arguments_.subspan(none);
  return none;
}

size_t Binder::length() { return size_t(next<double>()); }

void Binder::expect_length(size_t wanted) {
  const size_t given = length();
  check(given == wanted, label_, ": its kernel takes ", wanted, " values where ", given,
        " are declared");
}

void Binder::read(bool& value) { value = next<double>() != 0; }
void Binder::read(int& value) { value = int(std::clamp<double>(next<double>(), INT_MIN, INT_MAX)); }
void Binder::read(float& value) { value = float(next<double>()); }
void Binder::read(std::string& value) { value = next<std::string>(); }
void Binder::read(View& view) { operation_->views.emplace_back(&view, next<Tensor>()); }
void Binder::read(const Matrix*& matrix) { matrix = next<std::shared_ptr<Matrix>>().get(); }
void Binder::read(const float*& values) {
  values = next<std::shared_ptr<Vector>>()->values().data();
}
void Binder::read(std::span<const float>& values) {
  values = next<std::shared_ptr<Vector>>()->values();
}
void Binder::read(Vector*& vector) { vector = next<std::shared_ptr<Vector>>().get(); }
void Binder::read(Exchange& exchange) { exchange = next<Exchange>(); }

void Binder::read(Activation& activation) {
  const std::string& name = next<std::string>();
  const auto found = std::find(std::begin(kActivations), std::end(kActivations), name);
  check(found != std::end(kActivations), label_, ": there is no activation ", name);
  activation = Activation(found - std::begin(kActivations));
}

void Binder::read(PagedLayer& layer) {
  std::string name;
  auto fields =
      std::tie(layer.kv_heads, layer.key_dim, layer.value_dim, layer.window, name, layer.table);
  read(fields);
  cache_.declare(layer, name);
  operation_->paged = &layer;
}

// The last dimension has room for whole panels.
void Binder::read(StateLayer& layer) {
  std::tuple<std::vector<int>> fields;
  read(fields);
  std::vector<int>& shape = std::get<0>(fields);
  check(!shape.empty(), label_, ": its state has no shape");
  shape.back() = round_up(shape.back(), kPanel);
  size_t bytes = sizeof(float);
  for (const int length : shape) bytes *= std::max(1, length);
  operation_->state = &layer;
  operation_->state_offset = cache_.states.declare(bytes);
}

}  // namespace selfright
