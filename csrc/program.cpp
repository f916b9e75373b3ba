#include "program.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <utility>

namespace selfright {
namespace {

class Stopwatch {
 public:
  double lap() {
    const auto now = std::chrono::steady_clock::now();
    return std::chrono::duration<double>(now - std::exchange(last_, now)).count();
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

void check_draw(const Draw& draw) {
  check(draw.vocab_limit >= 1, "vocab_limit is ", draw.vocab_limit);
  check(draw.uniform >= 0 && draw.uniform < 1, "uniform is ", draw.uniform, ", not in [0, 1)");
  check(draw.temperature >= 0, "temperature is ", draw.temperature);
  check(draw.bias_ids.size() == draw.bias_values.size(), "there are ", draw.bias_ids.size(),
        " bias_ids, but ", draw.bias_values.size(), " bias_values");
  check(std::all_of(draw.bias_values.begin(), draw.bias_values.end(),
                    [](float bias) { return bias < INFINITY; }),
        "a bias is infinite or NaN");
  check_indices({&draw.forced, 1}, -1, draw.width, "forced token");
  check_indices(draw.history, 0, draw.width, "history token");
  check_indices(draw.bias_ids, 0, draw.width, "bias_ids token");
  check_indices(draw.banned, 0, draw.width, "banned token");
}

}  // namespace

Program::Program(std::shared_ptr<Device> device, int max_rows, int max_outputs, size_t arena_floats,
                 Tensor result)
    : device_(std::move(device)),
      max_rows_(max_rows),
      max_outputs_(max_outputs),
      arena_floats_(arena_floats),
      result_(result) {
  check(max_rows >= 1 && max_outputs >= 0, "a program cannot have ", max_rows, " rows and ",
        max_outputs, " outputs");
  use(result);
}

void Program::append(const std::string& kind, const std::string& label, std::function<void()> run) {
  operations_.push_back({kind + " " + label, &seconds_[kind], std::move(run)});
}

void Program::require(std::function<void(const Batch&)> condition) {
  conditions_.push_back(std::move(condition));
}

void Program::use(const Tensor& tensor) {
  check(tensor.width >= 1 && size_t(tensor.width) <= tensor.stride && tensor.merged >= 1,
        "a tensor cannot have a width of ", tensor.width);
  const size_t rows = (tensor.selected ? max_outputs_ : max_rows_) / tensor.merged;
  check(rows == 0 || tensor.offset + (rows - 1) * tensor.stride + tensor.width <= arena_floats_,
        "a tensor lies outside the arena");
}

size_t Program::declare_pages(size_t bytes) {
  paged_ = true;
  return device_->cache.pages.declare(bytes);
}

size_t Program::declare_state(size_t bytes) {
  stateful_ = true;
  return device_->cache.states.declare(bytes);
}

size_t Program::list_product(std::vector<const Matrix*> matrices) {
  products_.push_back(std::move(matrices));
  return products_.size() - 1;
}

// The threads share out a product's panels in about equal runs, in order. A wrong guess at where
// one starts only wastes a fetch.
void Program::expect_product_after(size_t place) const {
  const std::vector<const Matrix*>& matrices = products_[(place + 1) % products_.size()];
  ThreadPool& pool = device_->pool;
  size_t panels = 0;
  for (const Matrix* matrix : matrices) panels += matrix->panels();
  auto matrix = matrices.begin();
  size_t passed = 0;
  for (int thread = 0; thread < pool.threads(); ++thread) {
    const size_t first = pool.first_task(thread, panels);
    if (first == panels) break;
    while (first - passed >= size_t((*matrix)->panels())) passed += (*matrix++)->panels();
    const int panel = int(first - passed);
    const size_t share = pool.first_task(thread + 1, panels) - first;
    pool.expect(thread, (*matrix)->panel(panel), share * (*matrix)->panel_bytes(panel));
  }
}

View Program::view(const Tensor& tensor) const {
  return {reinterpret_cast<float*>(arena_->data()) + tensor.offset, tensor.stride,
          (tensor.selected ? outputs_ : rows_) / tensor.merged, tensor.width};
}

void Program::check_loaded() const {
  for (const auto& matrix : matrices_) check(matrix->loaded(), matrix->name, " is not loaded");
  for (const auto& vector : vectors_) {
    check(vector->values.size() == vector->size, "a vector of ", vector->size, " is not loaded");
  }
}

void Program::group_by_adapter(const Batch& batch) {
  std::vector<int32_t> of_tokens, of_outputs;
  if (!batch.adapters.empty()) {
    for (const int32_t sequence : batch.sequence_of) of_tokens.push_back(batch.adapters[sequence]);
    for (const int32_t row : batch.outputs) of_outputs.push_back(of_tokens[row]);
  }
  adapters_[0].group(of_tokens);
  adapters_[1].group(of_outputs);
}

void Program::run(Batch& batch) {
  if (!arena_) {
    check_loaded();
    arena_ = std::make_unique<Region>(arena_floats_ * sizeof(float));
  }
  batch.prepare(max_rows_, max_outputs_);
  if (paged_) batch.check_pages(device_->cache);
  if (stateful_) batch.check_states(device_->cache);
  for (const auto& condition : conditions_) condition(batch);

  group_by_adapter(batch);
  batch_ = &batch;
  rows_ = batch.rows();
  outputs_ = int(batch.outputs.size());
  const Progress& progress = device_->pool.progress();
  Stopwatch stopwatch;
  for (const Operation& operation : operations_) {
    progress.announce(operation.label);
    operation.run();
    *operation.seconds += stopwatch.lap();
  }
  progress.announce("");
}

View Program::result() const {
  check(rows_ > 0, "the program has not run yet");
  return view(result_);
}

std::vector<Drawn> Program::sample(std::span<Draw> draws, std::span<const int> rows) {
  Stopwatch stopwatch;
  const View logits = result();
  check_indices(rows, 0, logits.rows, "row");
  for (size_t i = 0; i < draws.size(); ++i) {
    draws[i].logits = logits.row(rows[i]);
    draws[i].width = logits.width;
    draws[i].vocab_limit = std::min(draws[i].vocab_limit, logits.width);
    check_draw(draws[i]);
  }
  std::vector<Drawn> drawn(draws.size());
  device_->pool.progress().announce("sample");
  device_->pool.run(draws.size(), [&](size_t i) { device_->kernels.sample(draws[i], drawn[i]); });
  device_->pool.progress().announce("");
  seconds_["sample"] += stopwatch.lap();
  return drawn;
}

}  // namespace selfright
