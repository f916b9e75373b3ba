// How a kernel becomes an operation. selfright/ops declares each operation and checks its shapes.
// Its kernel, in operations/, is a function of the same name:
//
//   void add(Step& step, View a, View b, View out) { ... }
//   OPERATION(add);
//
// The parameters are the declared ones in their order, then the layer of cache if it declares one,
// then the result, which never overlaps an input. Binder lists the types that they may have.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "kernels.h"

namespace selfright {

class Program;

// What a kernel is given beside its arguments.
struct Step {
  // Products with a layer's matrices: it adds each row's adapter, and has waiting threads fetch the
  // weights that the program multiplies next.
  void project(std::span<Product> products);

  Program& program;
  ThreadPool& pool;
  const Batch& batch;
  const bool exact;
};

// A norm's weight, a bias and the like. Its size and address are known before its values are.
class Vector {
 public:
  explicit Vector(size_t size) : size_(size), values_(new float[size]) {}

  void fill(std::span<const float> values);
  bool loaded() const { return loaded_; }
  std::span<const float> values() const { return {values_.get(), size_}; }
  // The values, taken as [rows][columns], as [columns][rows]. The first call makes the copy.
  const float* transposed(size_t rows);

 private:
  const size_t size_;
  const std::unique_ptr<float[]> values_;
  std::vector<float> transposed_;
  bool loaded_ = false;
};

// A place in a program's arena, counted in floats, and which of a step's rows it holds.
struct Tensor {
  size_t offset;
  size_t stride;
  int width;
  bool selected;  // the batch's outputs, not its tokens
  int merged;     // this many of those make one row
};

// Talks to other ranks. An absent tensor is an empty view.
using Exchange = std::function<void(View x, View out)>;

// A call's arguments arrive flattened: a sequence or a dataclass is its length, then its items.
using Argument = std::variant<std::monostate, double, std::string, Tensor, std::shared_ptr<Matrix>,
                              std::shared_ptr<Vector>, Exchange>;

// A kernel with its arguments. Before each run, the program points its views and layers at memory.
struct Operation {
  virtual ~Operation() = default;
  virtual void run(Step& step) = 0;

  std::string label;
  double* seconds = nullptr;
  std::vector<std::pair<View*, Tensor>> views;
  PagedLayer* paged = nullptr;
  StateLayer* state = nullptr;
  size_t state_offset = 0;
};

// Reads arguments into a kernel's parameters. None leaves a parameter zero, null or empty.
class Binder {
 public:
  Binder(std::span<const Argument> arguments, const std::string& label, Cache& cache)
      : arguments_(arguments), label_(label), cache_(cache) {}

  template <class... Parameters>
  std::unique_ptr<Operation> bind(void (*kernel)(Step&, Parameters...)) {
    struct Bound : Operation {
      void run(Step& step) override {
        std::apply([&](auto&... each) { function(step, each...); }, arguments);
      }
      decltype(kernel) function;
      std::tuple<std::decay_t<Parameters>...> arguments;
    };
    Bound* const bound = new Bound();
    operation_.reset(bound);
    bound->function = kernel;
    read(bound->arguments);
    return std::move(operation_);
  }

 private:
  void read(bool&);
  void read(int&);
  void read(float&);
  void read(std::string&);
  void read(Activation&);
  void read(View&);
  void read(const Matrix*&);
  void read(const float*&);  // a Vector, as are the next two
  void read(std::span<const float>&);
  void read(Vector*&);
  void read(PagedLayer&);
  void read(StateLayer&);
  void read(Exchange&);

  template <class T>
  void read(std::optional<T>& value) {
    read(value.emplace());
  }
  template <class T>
  void read(std::vector<T>& items) {
    items.resize(length());
    for (T& item : items) read_unless_none(item);
  }
  template <class... T>
  void read(std::tuple<T...>& items) {
    expect_length(sizeof...(T));
    std::apply([&](auto&... item) { (read_unless_none(item), ...); }, items);
  }
  // A dataclass is a struct whose `fields` ties its members, in the dataclass's order.
  template <class T>
  void read(T& dataclass) {
    auto fields = dataclass.fields();
    read(fields);
  }

  template <class T>
  void read_unless_none(T& value) {
    if (!skip_none()) read(value);
  }
  template <class T>
  const T& next();
  bool skip_none();
  size_t length();
  void expect_length(size_t wanted);

  std::span<const Argument> arguments_;  // those that are left
  const std::string& label_;
  Cache& cache_;
  std::unique_ptr<Operation> operation_;
};

using Bind = std::unique_ptr<Operation> (*)(Binder&);

// This runs when the module is loaded, on any CPU, so it must never be inlined into a kernel's
// file.
bool register_kernel(const Kernels& build, const char* name, Bind bind);
Bind find_kernel(const Kernels& build, const std::string& name);

#define OPERATION(name)                                           \
  extern const Kernels kKernels;                                  \
  const bool name##_is_registered = ::selfright::register_kernel( \
      kKernels, #name, [](Binder& binder) { return binder.bind(name); })

}  // namespace selfright
