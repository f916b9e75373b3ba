// Matrix products: brings activations into the form that each matrix wants, shares the panels out
// among the threads, and finishes each with its bias, activation and residual.
#pragma once

#include "kernels/coded_product.h"
#include "kernels/finish.h"
#include "kernels/float_product.h"
#include "kernels/panel_groups.h"
#include "kernels/rotated_product.h"
#include "matrix_unit.h"

namespace selfright::SELFRIGHT_ISA {

enum class Form { floats, bfloat16_pairs, blocks, runs };

inline Form form_for(const Matrix& matrix, bool exact) {
  const Layout& layout = matrix.layout;
  if (layout.is_rotated()) return Form::runs;
  if (layout.is_integer() && !exact) return Form::blocks;
#ifndef SELFRIGHT_BFLOAT16_DOTS
  if (!matrix.unit) return Form::floats;
#endif
  const bool pairs = layout.format == Format::bfloat16 || layout.format == Format::packed_bfloat16;
  return pairs && !exact && !matrix.float_inputs ? Form::bfloat16_pairs : Form::floats;
}

// Activations, as one matrix reads them.
struct Operand {
  Operand(View x_, const Matrix& matrix_, bool exact)
      : x(x_),
        matrix(&matrix_),
        form(form_for(matrix_, exact)),
        data(reinterpret_cast<const std::byte*>(x_.data)),
        row_bytes(x_.stride * sizeof(float)) {}

  bool reshaped() const { return !matrix->order().empty() || matrix->layout.depth != x.width; }
  bool staged() const { return form != Form::floats || reshaped(); }
  bool serves(const Operand& other) const {
    const Layout &own = matrix->layout, &others = other.matrix->layout;
    return x.data == other.x.data && x.rows == other.x.rows && x.width == other.x.width &&
           form == other.form && own.block == others.block && own.depth == others.depth &&
           own.coding.zero == others.coding.zero && matrix->order() == other.matrix->order() &&
           (form != Form::runs || own.format == others.format);
  }
  // Rotated rows are stored a run at a time: see rotated_rows.h.
  int runs() const {
    const Layout& layout = matrix->layout;
    return form == Form::runs ? divide_up(layout.depth, run_inputs(layout.bits())) : 1;
  }
  size_t staged_bytes() const { return runs() * staged_row_bytes() * x.rows; }
  size_t staged_row_bytes() const {
    if (form == Form::runs) return run_bytes(matrix->layout.bits());
    if (form == Form::blocks) return quantized_row_bytes(matrix->layout);
    return round_up(matrix->layout.depth * sizeof(float), kCacheLine) | kCacheLine;
  }

  void stage_row(int row, std::byte* out) const {
    const Layout& layout = matrix->layout;
    const float* values = x.row(row);
    if (reshaped()) {
      static thread_local Scratch scratch;
      float* copy = scratch.get<float>(layout.depth);
      const std::vector<int32_t>& order = matrix->order();
      for (int k = 0; k < x.width; ++k) copy[k] = values[order.empty() ? k : order[k]];
      std::fill(copy + x.width, copy + layout.depth, 0.0f);
      values = copy;
    }
    if (form == Form::floats) {
      std::memcpy(out, values, layout.depth * sizeof(float));
    } else if (form == Form::bfloat16_pairs && matrix->unit) {
      matrix->unit->round_row(values, layout.depth, out);
#ifdef SELFRIGHT_BFLOAT16_DOTS
    } else if (form == Form::bfloat16_pairs) {
      for_lanes(layout.depth, [&](Lanes lanes) INLINED {
        store_bfloat16(out + 2 * lanes.index, lanes.load(values));
      });
#endif
    } else if (form == Form::runs) {
      with_rotated(layout, [&]<class Weights>(Weights) {
        quantize_runs<Weights>(values, layout.depth, out, x.rows * row_bytes);
      });
    } else if (layout.block == 16) {
      quantize_row<16>(values, layout.depth, layout.coding.zero, out);
    } else {
      quantize_row<32>(values, layout.depth, layout.coding.zero, out);
    }
  }

  // How many panels it would multiply side by side, for this many rows at a time.
  int panels_at_once(int rows) const {
    static_assert(kStreams == 1 || kSideBySideRows <= std::min(kOnePassRows, kStreamedRows));
    if (x.rows <= kSideBySideRows) {
      return form == Form::blocks || !matrix->layout.is_integer() ? kStreams : 1;
    }
    if (form != Form::runs || rows <= kOnePassRows) return 1;
    return runs() * staged_row_bytes() * rows > kCachedRowBytes ? kSharingPanels : kTilePanels;
  }

  // Returns false if the matrix's unit leaves this product to the vectors.
  bool multiply_on_unit(Panels panels, const std::byte* first, int rows, float* sums) const {
    for (int i = 0; i < panels.count; ++i, sums += rows * kPanel) {
      const PanelProduct in{matrix->layout, matrix->panel(panels[i]), first, row_bytes,
                            x.rows * row_bytes, rows, sums};
      if (form == Form::bfloat16_pairs) {
        matrix->unit->bfloat16_product(in);
      } else if (form == Form::floats || !matrix->unit->integer_product(in)) {
        return false;
      }
    }
    return true;
  }

  // Writes [panels][rows][32] sums.
  void multiply(Panels panels, int first_row, int rows, float* sums,
                const Destination& destination = {}) const {
    const Layout& layout = matrix->layout;
    const std::byte* first = data + first_row * row_bytes;
    const bool fetches_later = form == Form::runs && !matrix->unit;
    for (int i = 0; !fetches_later && i < panels.count; ++i) destination.prefetch(i, 0, rows);
    if (matrix->unit && multiply_on_unit(panels, first, rows, sums)) return;
    if (form == Form::blocks || form == Form::runs) {
      const size_t stride = panels.stride * matrix->panel_bytes(0);
      const IntegerOperands in{layout, matrix->panel(panels.first), stride, first, row_bytes};
      if (form == Form::runs) {
        return rotated_product(in, x.rows, panels.count, rows, sums, destination);
      }
      if (layout.is_coded()) return coded_product(in, panels.count, rows, sums);
      return integer_product(in, panels.count, rows, sums);
    }
    const auto with = [&]<class Arithmetic>(Arithmetic, auto make) {
      const Run all{reinterpret_cast<const float*>(first), row_bytes / sizeof(float),
                    layout.depth / 4, false, sums};
      const auto decoder_of = [&](int i) INLINED { return make(matrix->panel(panels[i])); };
      float_product<Arithmetic>(decoder_of, panels.count, all, rows);
    };
#ifdef SELFRIGHT_BFLOAT16_DOTS
    if (form == Form::bfloat16_pairs && layout.format == Format::bfloat16) {
      return with(PairedInputs(), [](const std::byte* at) { return PairDecoder{at}; });
    }
    if (form == Form::bfloat16_pairs) {
      return with(PairedInputs(),
                  [&](const std::byte* at) { return PackedPairDecoder(at, layout); });
    }
#endif
    with_decoder(layout, [&](auto make) { with(FloatInputs(), make); });
  }

  View x;
  const Matrix* matrix;
  Form form;
  const std::byte* data;  // x itself, or its staged copy
  size_t row_bytes;
};

// Copies the operands that need another form. Neighbours that need the same form of the same input
// share it.
inline void stage(ThreadPool& pool, std::vector<Operand>& operands) {
  const auto shares = [&](size_t i) { return i > 0 && operands[i - 1].serves(operands[i]); };
  size_t bytes = 0;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (operands[i].staged() && !shares(i)) bytes += operands[i].staged_bytes();
  }
  static thread_local Scratch scratch;
  std::byte* room = scratch.get<std::byte>(bytes);
  for (size_t i = 0; i < operands.size(); ++i) {
    Operand& operand = operands[i];
    if (shares(i)) {
      operand.data = operands[i - 1].data;
      operand.row_bytes = operands[i - 1].row_bytes;
    } else if (operand.staged()) {
      operand.data = room;
      operand.row_bytes = operand.staged_row_bytes();
      for_rows(pool, operand.x.rows, operand.x.width,
               [&](int row) { operand.stage_row(row, room + row * operand.row_bytes); });
      room += operand.staged_bytes();
    }
  }
}

inline void add_update(const Update& update, int panel, int first_row, int rows, float* sums) {
  const auto first = std::lower_bound(update.rows.begin(), update.rows.end(), first_row);
  const int count = int(std::lower_bound(first, update.rows.end(), first_row + rows) - first);
  if (count == 0) return;
  static thread_local Scratch scratch;
  float* additions = scratch.get<float>(size_t(count) * kPanel);
  Operand(update.narrow, *update.up, true)
      .multiply({panel}, int(first - update.rows.begin()), count, additions);
  for (int i = 0; i < count; ++i) {
    float* to = sums + (first[i] - first_row) * kPanel;
    UNROLL for (int at = 0; at < kPanel; at += kLanes) {
      store(to + at, load(to + at) + load(additions + i * kPanel + at));
    }
  }
}

// The most rows in one task: enough to pay for widening a panel, few enough to stay in cache.
constexpr int kTaskRows = 264;
constexpr int kRotatedTaskRows = 144;  // their panels go two or four at a time

inline void multiply(ThreadPool& pool, std::span<const Product> products, bool exact) {
  struct Share {
    size_t end_task;
    size_t operand;
    int task_rows;
    PanelGroups groups;
  };
  std::vector<Operand> operands;
  std::vector<Share> shares;
  operands.reserve(2 * products.size());
  shares.reserve(products.size());
  size_t panels = 0;
  for (const Product& product : products) panels += product.first.matrix->panels();
  // With few panels for many threads, cut the rows finer too.
  const int wanted_cuts = int(divide_up(4 * size_t(pool.threads()), std::max<size_t>(panels, 1)));

  size_t tasks = 0;
  for (const Product& product : products) {
    const int rows = product.x.rows;
    const int most = product.first.matrix->layout.is_rotated() ? kRotatedTaskRows : kTaskRows;
    const int cuts = std::max({1, divide_up(rows, most), std::min(wanted_cuts, rows / 24)});
    const int task_rows = std::clamp(round_up(divide_up(rows, cuts), kTileRows), 1, most);
    const size_t operand = operands.size();
    operands.emplace_back(product.x, *product.first.matrix, exact);
    if (product.up.matrix) operands.emplace_back(product.x, *product.up.matrix, exact);
    const int count = product.first.matrix->panels();
    const int threads = int(divide_up(size_t(count) * pool.threads(), panels));  // its share
    const PanelGroups groups(count, threads,
                             std::min(operands[operand].panels_at_once(task_rows),
                                      operands.back().panels_at_once(task_rows)));
    tasks += size_t(divide_up(rows, task_rows)) * groups.size();
    shares.push_back({tasks, operand, task_rows, groups});
  }
  stage(pool, operands);

  pool.run(tasks, [&](size_t task) {
    const auto share = std::partition_point(shares.begin(), shares.end(),
                                            [&](const Share& s) { return s.end_task <= task; });
    const Product& product = products[share - shares.begin()];
    if (share != shares.begin()) task -= share[-1].end_task;
    const Panels own = share->groups[int(task % share->groups.size())];
    const int first_row = int(task / share->groups.size()) * share->task_rows;
    const int rows = std::min(share->task_rows, product.x.rows - first_row);
    const int floats = rows * kPanel;  // of one panel

    static thread_local Scratch scratch;
    float* sums = scratch.get<float>(2 * own.count * floats);
    float* up_sums = sums + own.count * floats;
    const Destination destination{product.out, product.residual, own, first_row};
    const auto project = [&](const Projection& projection, const Operand& operand, float* to) {
      operand.multiply(own, first_row, rows, to, to == sums ? destination : Destination{});
      for (const Update& update : projection.updates) {
        for (int i = 0; i < own.count; ++i) {
          add_update(update, own[i], first_row, rows, to + i * floats);
        }
      }
    };
    project(product.first, operands[share->operand], sums);
    if (product.up.matrix) project(product.up, operands[share->operand + 1], up_sums);
    for (int i = 0; i < own.count; ++i) {
      finish_panel(product, own[i], first_row, rows, sums + i * floats, up_sums + i * floats);
    }
  });
}

}  // namespace selfright::SELFRIGHT_ISA
