// A recorded forward pass: a list of operations over one arena of activations, replayed each step.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "adapters.h"
#include "kernels.h"

namespace selfright {

// What the programs of one model share.
struct Device {
  Device(const std::string& isa, int threads, bool exact_, CacheType type, int page_size,
         Progress progress)
      : kernels(kernels_for(isa)), pool(threads, progress), cache(type, page_size), exact(exact_) {}

  const Kernels& kernels;
  ThreadPool pool;
  Cache cache;
  const bool exact;
};

// A norm's weight, a bias and the like. Its size is known before its values are.
struct Vector {
  size_t size;
  std::vector<float> values = {};
};

// A place in the arena, counted in floats, and which of a step's rows it holds.
struct Tensor {
  bool same_rows(const Tensor& other) const {
    return selected == other.selected && merged == other.merged;
  }
  bool per_token() const { return !selected && merged == 1; }

  size_t offset;
  size_t stride;
  int width;
  bool selected;  // the batch's outputs, not its tokens
  int merged;     // this many of those make one row
};

class Program {
 public:
  Program(std::shared_ptr<Device> device, int max_rows, int max_outputs, size_t arena_floats,
          Tensor result);

  // For building: see operations.h.
  void append(const std::string& kind, const std::string& label, std::function<void()> run);
  // Each is tried on every batch before any operation runs.
  void require(std::function<void(const Batch&)> condition);
  void use(const Tensor& tensor);
  void use(const std::shared_ptr<Matrix>& matrix) { matrices_.push_back(matrix); }
  void use(const std::shared_ptr<Vector>& vector) { vectors_.push_back(vector); }
  size_t declare_pages(size_t bytes);
  size_t declare_state(size_t bytes);
  // Notes the matrices of one multiply, and returns its place among the program's.
  size_t list_product(std::vector<const Matrix*> matrices);
  // Has waiting threads fetch the weights of the next one.
  void expect_product_after(size_t place) const;

  // For operations, while they run.
  Device& device() const { return *device_; }
  const Batch& batch() const { return *batch_; }
  View view(const Tensor& tensor) const;
  AdapterRows& adapters_of(const Tensor& tensor) { return adapters_[tensor.selected]; }
  Scratch& scratch() { return scratch_; }

  void run(Batch& batch);
  View result() const;
  // Checks each draw, and points it at its row of the result.
  std::vector<Drawn> sample(std::span<Draw> draws, std::span<const int> rows);
  const std::map<std::string, double>& seconds() const { return seconds_; }

 private:
  struct Operation {
    std::string label;
    double* seconds;
    std::function<void()> run;
  };

  void check_loaded() const;
  void group_by_adapter(const Batch& batch);

  const std::shared_ptr<Device> device_;
  const int max_rows_;
  const int max_outputs_;
  const size_t arena_floats_;
  const Tensor result_;
  std::vector<Operation> operations_;
  std::vector<std::vector<const Matrix*>> products_;
  std::vector<std::function<void(const Batch&)>> conditions_;
  std::vector<std::shared_ptr<Matrix>> matrices_;
  std::vector<std::shared_ptr<Vector>> vectors_;
  std::map<std::string, double> seconds_;
  bool paged_ = false;
  bool stateful_ = false;

  std::unique_ptr<Region> arena_;  // reserved at the first run, so that measuring is free
  Scratch scratch_;
  AdapterRows adapters_[2];  // of the tokens, and of the outputs
  const Batch* batch_ = nullptr;
  int rows_ = 0;
  int outputs_ = 0;
};

}  // namespace selfright
