// A weight matrix, laid out for the kernels.
//
// It is a row of panels. A panel holds 32 outputs and is read front to back along the inputs, one
// 32-bit word per output at a time: a float, a pair of bfloat16, four bytes or eight nibbles of
// consecutive inputs. That is also the layout that VNNI and AMX instructions want.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "memory.h"

namespace selfright {

constexpr int kPanel = 32;
constexpr int kPanelLine = 4 * kPanel;  // bytes: one word for each output
constexpr int kRotation = 64;           // inputs that are mixed before they are quantised

enum class Format {
  float32,
  float16,  // the exception: half a word per output at a time
  bfloat16,
  packed_bfloat16,  // lossless, about 12 bits: see kernels/decoders.h
  fp8,              // each group: float32 scales, then values
  affine4,          // each group: scales and offsets (or float16 scales and zeros), then values
  affine8,
  rotated4,  // each 64 inputs: float16 scales, then values + 8
  rotated8,  // float32 scales, then all values + 128
};

struct Layout {
  Layout(Format format, int inputs, int group, bool compact);

  bool is_affine() const { return format == Format::affine4 || format == Format::affine8; }
  bool is_rotated() const { return format == Format::rotated4 || format == Format::rotated8; }
  int bits() const;
  int groups() const { return divide_up(depth, group); }
  size_t group_header_bytes() const;
  size_t packed_header_bytes() const;
  size_t max_panel_bytes() const;

  Format format;
  bool compact;
  int block;  // inputs that share one activation scale; for floats, the 4 that are read at once
  int depth;  // inputs, padded with zeros to whole blocks
  int group;  // inputs that share a weight scale
};

// Consecutive outputs as a checkpoint has them: see Rows in matrices.py.
struct SourceRows {
  const std::byte* values;
  const float* scales;
  const float* offsets;
  int count;
};

struct Kernels;

class Matrix {
 public:
  // Adds up @ down to the matrix. Both are float matrices, and the rank is a multiple of 4.
  struct Adapter {
    std::shared_ptr<const Matrix> down;
    std::shared_ptr<const Matrix> up;
  };

  Matrix(std::string name, int outputs, int inputs, Layout source, Format format);

  int panels() const { return divide_up(outputs, kPanel); }
  const std::byte* panel(int index) const { return data_.get() + offsets()[index]; }
  size_t panel_bytes(int index) const { return offsets()[index + 1] - offsets()[index]; }
  size_t max_bytes() const;
  // What it will probably take: the size of packed values depends on them.
  size_t expected_bytes() const;
  bool loaded() const { return loaded_outputs_ == outputs; }
  std::byte* data() const { return data_.get(); }
  size_t bytes() const { return loaded() ? offsets()[panels()] : 0; }

  // Converts the next outputs: whole panels, except at the end.
  void append(const Kernels& kernels, Arena& arena, const SourceRows& rows);
  // To load what data() once held: fill the room that this returns, then call adopt.
  std::byte* reserve(Arena& arena, size_t bytes);
  void adopt();
  void set_order(std::vector<int32_t> order);
  const std::vector<int32_t>& order() const { return order_; }
  // Null matrices empty the slot.
  void set_adapter(int slot, Adapter adapter);
  const Adapter* adapter(int slot) const {
    return size_t(slot) < adapters_.size() && adapters_[slot].down ? &adapters_[slot] : nullptr;
  }

  const std::string name;
  const int outputs;
  const int inputs;
  const Layout source;
  const Layout layout;

 private:
  // The data starts with each panel's offset, and the end's.
  uint64_t* offsets() const { return reinterpret_cast<uint64_t*>(data_.get()); }
  size_t table_bytes() const { return round_up(8 * (size_t(panels()) + 1), kCacheLine); }

  std::shared_ptr<std::byte> data_;
  size_t reserved_ = 0;
  int loaded_outputs_ = 0;
  std::vector<int32_t> order_;  // stored column j multiplies input order_[j]; empty if natural
  std::vector<Adapter> adapters_;
};

}  // namespace selfright
