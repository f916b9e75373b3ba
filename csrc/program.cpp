#include "program.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>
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
  check(draw.ids.empty() || std::ssize(draw.ids) == draw.width, "there are ", draw.ids.size(),
        " ids for ", draw.width, " logits");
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

Program::Program(std::shared_ptr<Device> device, Needs needs, size_t arena_floats,
                 std::vector<Tensor> results)
    : device_(std::move(device)),
      needs_(std::move(needs)),
      arena_floats_(arena_floats),
      results_(std::move(results)) {
  check(needs_.max_rows >= 1 && needs_.max_outputs >= 0, "a program cannot have ", needs_.max_rows,
        " rows and ", needs_.max_outputs, " outputs");
  for (const Tensor& result : results_) use(result);
}

void Program::append(const std::string& name, const std::string& place,
                     std::span<const Argument> arguments) {
  for (const Argument& argument : arguments) {
    if (auto* tensor = std::get_if<Tensor>(&argument)) use(*tensor);
    if (auto* matrix = std::get_if<std::shared_ptr<Matrix>>(&argument)) {
      matrices_.emplace_back(*matrix)->unit = device_->unit;
    }
    if (auto* vector = std::get_if<std::shared_ptr<Vector>>(&argument)) vectors_.push_back(*vector);
  }
  const std::string label = name + " " + place;
  Binder binder(arguments, label, device_->cache);
  Operation& operation = *operations_.emplace_back(find_kernel(device_->kernels, name)(binder));
  operation.label = label;
  operation.seconds = &seconds_[name];
  if (const PagedLayer* layer = operation.paged) {
    check(size_t(layer->table) < needs_.windows.size(), label, ": there is no table ", layer->table);
    const int kept = needs_.windows[layer->table];
    check(kept == 0 || kept == layer->window, label, ": its table keeps only ", kept, " tokens");
    paged_ = true;
  }
  crosses_ |= name.starts_with("cross_");
  stateful_ |= operation.state != nullptr;
}

void Program::use(const Tensor& tensor) {
  check(tensor.width >= 1 && size_t(tensor.width) <= tensor.stride && tensor.merged >= 1,
        "a tensor cannot have a width of ", tensor.width);
  const size_t rows = (tensor.selected ? needs_.max_outputs : needs_.max_rows) / tensor.merged;
  check(rows == 0 || tensor.offset + (rows - 1) * tensor.stride + tensor.width <= arena_floats_,
        "a tensor lies outside the arena");
  merged_[tensor.selected] = std::lcm(merged_[tensor.selected], tensor.merged);
}

void Step::project(std::span<Product> products) {
  program.prefetch_after(products);
  const Kernels& kernels = program.device_->kernels;
  const Tensor& x = program.running_->views.front().second;
  if (x.merged == 1) program.adapters_[x.selected].attach(kernels, pool, products);
  kernels.multiply(pool, products, exact);
}

// The threads share out a product's panels in about equal runs, in order. A wrong guess at where
// one starts only wastes a fetch.
void Program::prefetch_after(std::span<const Product> products) {
  if (products_done_++ == products_.size()) {
    products_.emplace_back();
    for (const Product& product : products) products_.back().push_back(product.first.matrix);
  }
  const std::vector<const Matrix*>& matrices = products_[products_done_ % products_.size()];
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

void Program::locate(Operation& operation, const Batch& batch) const {
  const Cache& cache = device_->cache;
  for (const auto& [parameter, tensor] : operation.views) *parameter = view(tensor);
  if (PagedLayer* layer = operation.paged) {
    cache.locate(*layer);
    layer->page_table = batch.pages.data() + layer->table * batch.sequences() * batch.pages_width;
    layer->table_width = batch.pages_width;
  }
  if (StateLayer* layer = operation.state) {
    *layer = {cache.states.data() + operation.state_offset, cache.states.entry_bytes()};
  }
}

void Program::check_loaded() const {
  for (const auto& matrix : matrices_) check(matrix->loaded(), matrix->name, " is not loaded");
  for (const auto& vector : vectors_) check(vector->loaded(), "a vector is not loaded");
}

void Program::check_batch(Batch& batch) const {
  batch.prepare(needs_);
  if (paged_) batch.check_pages(device_->cache, needs_.windows);
  if (crosses_) batch.check_encoder_pages(device_->cache);
  if (stateful_) batch.check_states(device_->cache);
  for (const bool selected : {false, true}) {
    const size_t rows = (selected ? batch.outputs : batch.tokens).size();
    check(rows % merged_[selected] == 0, rows, " rows cannot be merged ", merged_[selected],
          " at a time");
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
    arena_ = std::make_unique<Region>(arena_floats_ * sizeof(float), /*scratch=*/true);
  }
  check_batch(batch);
  // In a virtual machine whose host hands memory over late, this can be a seventh of the work.
  if (const std::vector<std::byte*>& fresh = batch.fresh_memory; !fresh.empty()) {
    device_->pool.run(fresh.size(), [&](size_t i) { Region::make_huge(fresh[i]); });
  }

  group_by_adapter(batch);
  rows_ = batch.rows();
  outputs_ = int(batch.outputs.size());
  products_done_ = 0;
  Step step{*this, device_->pool, batch, device_->exact};
  const Progress& progress = device_->pool.progress();
  Stopwatch stopwatch;
  for (const auto& operation : operations_) {
    progress.announce(operation->label);
    locate(*operation, batch);
    running_ = operation.get();
    operation->run(step);
    *operation->seconds += stopwatch.lap();
  }
  progress.announce("");
}

std::vector<SurveyedRun> Program::survey(Batch& batch) {
  std::vector<SurveyedRun> runs;
  Stopwatch stopwatch;
  ThreadPool& pool = device_->pool;
  pool.surveyor = [&](size_t tasks, const std::function<void()>& work) {
    const double before = stopwatch.lap();
    work();
    const double seconds = stopwatch.lap();
    runs.emplace_back(running_ ? running_->label : "", tasks, before, seconds);
    stopwatch.lap();
  };
  try {
    run(batch);
  } catch (...) {
    pool.surveyor = nullptr;
    throw;
  }
  pool.surveyor = nullptr;
  return runs;
}

View Program::result(size_t index) const {
  check(rows_ > 0, "the program has not run yet");
  return view(results_.at(index));
}

std::vector<Drawn> Program::sample(std::span<Draw> draws, std::span<const int> rows) {
  Stopwatch stopwatch;
  const View logits = result(0);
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
