// Rows of 8-bit activations times panels of coded weights.
//
// A code takes longer to read than to multiply. So a group's weights are read once, and stay in
// registers while the rows pass. The arithmetic is that of integer_product.h.
#pragma once

#include "kernels/integer_product.h"

namespace selfright::SELFRIGHT_ISA {

constexpr int kWeightRegisters = kAccumulators >= 16 ? 16 : 8;
constexpr int kRowsInFlight = 4;
// Enough to pay for reading the codes, and few enough streams for the CPU to fetch them ahead.
constexpr int kPassRows = 32;

// One group's weights, for some vectors of outputs. kNarrow: its products add up in 16 bits.
template <CodeShape kShape, bool kNarrow>
struct HeldGroup {
  static constexpr int kWords = kShape.group / 4;
  static constexpr int kVectors = std::min(kPanelVectors, kWeightRegisters / kWords);

  // `x` is the first row's block, and `totals` its first sum for these outputs.
  template <int kRows>
  INLINE void add_rows(const std::byte* x, size_t stride, float* totals) const {
    I32 sums[kRows][kVectors];
    UNROLL for (int r = 0; r < kRows; ++r) {
      const I32 start = repeat_word(x + r * stride + offsetof(BlockHeader, start_for_bytes));
      UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = start;
    }
    const auto for_products = [&](auto add) INLINED {
      UNROLL for (int word = 0; word < kWords; ++word) {
        UNROLL for (int r = 0; r < kRows; ++r) {
          const I32 four = repeat_word(x + r * stride + sizeof(BlockHeader) + 4 * word);
          UNROLL for (int v = 0; v < kVectors; ++v) add(r, v, weights[word][v], four);
        }
      }
    };
    if constexpr (kNarrow) {
#ifdef SELFRIGHT_PAIRED_BYTES
      U16 pairs[kRows][kVectors] = {};
      for_products([&](int r, int v, U8 held, I32 four) INLINED {
        pairs[r][v] = pinned(pairs[r][v] + multiply_pairs(held, four));
      });
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] += add_pairs(pairs[r][v]);
      }
#endif
    } else {
      for_products([&](int r, int v, U8 held, I32 four)
                       INLINED { sums[r][v] = pinned(dot_bytes(sums[r][v], held, four)); });
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      const std::byte* header = x + r * stride;
      const F32 x_scale = splat(load<float>(header + offsetof(BlockHeader, scale)));
      const F32 scaled_sum = splat(load<float>(header + offsetof(BlockHeader, scaled_sum)));
      UNROLL for (int v = 0; v < kVectors; ++v) {
        float* total = totals + r * kPanel + v * kLanes;
        const F32 sum = fma(to_float(sums[r][v]), x_scale * scales[v], load(total));
        store(total, kShape.offsets ? fma(offsets[v], scaled_sum, sum) : sum);
      }
    }
  }

  U8 weights[kWords][kVectors];
  F32 scales[kVectors];
  F32 offsets[kVectors];
};

// Adds to [panels][rows][32] sums.
template <CodeShape kShape, bool kNarrow>
__attribute__((noinline)) void coded_pass(const IntegerOperands& operands, int panels, int rows,
                                          float* sums) {
  using Group = HeldGroup<kShape, kNarrow>;
  constexpr int kGroups = kChunk / kShape.group;
  // Local copies are not reloaded after each store.
  const IntegerOperands in = operands;
  const int depth = in.layout.depth, span = in.layout.coding.span;
  const ScaleType type = kShape.offsets ? ScaleType::int8 : in.layout.coding.scale;
  const size_t header_bytes = in.layout.group_header_bytes();
  const size_t ahead = kStreamAhead / panels;
  const U8 table = repeat_table(in.layout.coding.table.data());
  const auto fetch = [&](const std::byte* from, int lines) INLINED {
    UNROLL for (int line = 0; line < lines; ++line) {
      const uintptr_t address = uintptr_t(from) + ahead + line * kCacheLine;
      __builtin_prefetch(reinterpret_cast<const void*>(address));
    }
  };

  const std::byte* at = in.panel;
  const std::byte* factors = nullptr;
  const std::byte* x = in.x;
  for (int k = 0, span_end = 0; k < depth; k += kChunk) {
    if (k == span_end) {
      factors = at;
      at += kShape.factor_bytes();
      span_end += span;
      for (int p = 0; p < panels; ++p) {
        fetch(factors + p * in.panel_stride, kShape.factor_bytes() / kCacheLine);
      }
    }
    for (int p = 0; p < panels; ++p) {
      const std::byte* const chunk = at + p * in.panel_stride;
      const std::byte* const own_factors = factors + p * in.panel_stride;
      fetch(chunk, kShape.bits * kPanelLine / kCacheLine + kGroups);
      UNROLL for (int g = 0; g < kGroups; ++g) {
        for (int first = 0; first < kPanelVectors; first += Group::kVectors) {
          Group group;
          UNROLL for (int v = 0; v < Group::kVectors; ++v) {
            const std::byte* header = chunk + g * header_bytes;
            group.scales[v] = read_scales(type, header, own_factors, first + v);
            group.offsets[v] =
                kShape.offsets ? read_offsets(header, own_factors, first + v) : F32{};
          }
          UNROLL for (int v = 0; v < Group::kVectors; ++v) {
            const std::byte* lines = chunk + kGroups * header_bytes + (first + v) * kVectorBytes;
            UNROLL for (int word = 0; word < Group::kWords; ++word) {
              const U8 codes = read_codes(kShape.bits, lines, g * Group::kWords + word);
              const U8 levels = kShape.has_table() ? look_up_levels(table, codes) : codes;
              group.weights[word][v] = levels ^ uint8_t(kByteShift);
            }
          }
          const std::byte* block = x + g * (sizeof(BlockHeader) + kShape.group);
          float* totals = sums + p * rows * kPanel + first * kLanes;
          int left = rows;
          for (; left >= kRowsInFlight; left -= kRowsInFlight) {
            group.template add_rows<kRowsInFlight>(block, in.stride, totals);
            block += kRowsInFlight * in.stride;
            totals += kRowsInFlight * kPanel;
          }
          for (; left > 0; --left, block += in.stride, totals += kPanel) {
            group.template add_rows<1>(block, in.stride, totals);
          }
        }
      }
    }
    at += kGroups * header_bytes + kShape.bits * kPanelLine;
    x += kGroups * sizeof(BlockHeader) + kChunk;
  }
}

template <CodeShape kShape>
auto coded_pass_for([[maybe_unused]] const Coding& coding) {
#ifdef SELFRIGHT_PAIRED_BYTES
  // Each half of a lane takes one pair from each word, and a pair is at most 128 times a level.
  constexpr int kHighestNarrow = 0x7FFF / (128 * kShape.group / 4);
  if constexpr (kShape.has_table()) {
    if (std::ranges::max(coding.table) > kHighestNarrow) return &coded_pass<kShape, false>;
  } else {
    static_assert((1 << kShape.bits) - 1 <= kHighestNarrow);
  }
  return &coded_pass<kShape, true>;
#else
  return &coded_pass<kShape, false>;
#endif
}

// Writes [panels][rows][32] sums. Several panels need at most kPassRows rows.
inline void coded_product(IntegerOperands in, int panels, int rows, float* sums) {
  const Coding& coding = in.layout.coding;
  std::fill_n(sums, panels * rows * kPanel, 0.0f);
  with_constant<int(std::size(kCodeShapes))>(coding.shape_index() + 1, [&](auto number) {
    const auto pass = coded_pass_for<kCodeShapes[number() - 1]>(coding);
    for (int first = 0, passes = divide_up(rows, kPassRows); first < rows; --passes) {
      const int even = round_up(divide_up(rows - first, passes), kRowsInFlight);
      const int count = std::min(even, rows - first);
      pass(in, panels, count, sums + first * kPanel);
      in.x += count * in.stride;
      first += count;
    }
  });
}

}  // namespace selfright::SELFRIGHT_ISA
