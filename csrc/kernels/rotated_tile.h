// The innermost loop of rotated_product.h: a tile of sums, over one run of inputs.
#pragma once

#include "kernels/integer_product.h"
#include "kernels/rotated_rows.h"

namespace selfright::SELFRIGHT_ISA {

struct PairSums {
  using Sum = I32;
#ifdef SELFRIGHT_PAIR_DOTS
  template <int kCount>
  static INLINE void add(Sum (&sums)[kCount], const U8* weights, I32 x) {
    UNROLL for (int v = 0; v < kCount; ++v) sums[v] = pinned(dot_pairs(sums[v], weights[v], x));
  }
#endif
  static INLINE I32 finish(Sum sum) { return sum; }
};

template <class Weights>
using SumsOf = std::conditional_t<Weights::kBits == 12, PairSums,
                                  std::conditional_t<Weights::kBits == 8, ByteSums, NibbleSums>>;

// One run of some panels, and of some rows.
struct RotatedRun {
  const std::byte* weights;
  size_t panel_stride;
  size_t stored_stride;  // between the stored panels, if `weights` is a copy
  size_t sums_stride;    // between the panels' [rows][32] sums
  const std::byte* x;
  int inputs;
  bool first;
  const std::byte* scales;  // of the first panel's outputs, in the last run of a format with such
};

// Adds a block's exact sums to a tile's totals, which a panel's first block starts, and its last
// brings to the outputs' scales. The tile has kVectors vectors of each panel.
template <class Weights, int kPanels, int kRows, int kVectors, class ScaleOf>
INLINE void add_block(const RotatedRun& run, const std::byte* header, bool last, int first_vector,
                      float* sums, const F32 (&exact)[kPanels][kRows][kVectors],
                      ScaleOf weight_scale) {
  alignas(kCacheLine) static constexpr float kZeros[kRows * kPanel] = {};
  const bool starts = run.first && header == run.x;
  const size_t sums_stride = run.sums_stride;
  float* to[kPanels];
  const float* from[kPanels];
  F32 scales[kPanels][kVectors];
  UNROLL for (int p = 0; p < kPanels; ++p) {
    to[p] = pinned_address(sums + p * sums_stride);
    from[p] = pinned_address(starts ? kZeros : to[p]);
    if constexpr (kBlockScaleBytes<Weights> != 0) {
      UNROLL for (int v = 0; v < kVectors; ++v) scales[p][v] = weight_scale(p, v);
    }
  }
  UNROLL for (int r = 0; r < kRows; ++r) {
    const std::byte* const own = header + r * run_bytes(Weights::kBits);
    const F32 row_scale = splat(load<float>(own + offsetof(RunHeader, scales)));
    UNROLL for (int p = 0; p < kPanels; ++p) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const int at = r * kPanel + v * kLanes;
        const F32 scale = kBlockScaleBytes<Weights> != 0 ? row_scale * scales[p][v] : row_scale;
        store(to[p] + at, fma(exact[p][r][v], scale, load(from[p] + at)));
      }
    }
  }
  if (kPanelScaleBytes<Weights> == 0 || !last || !run.scales) return;
  UNROLL for (int p = 0; p < kPanels; ++p) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const F32 scale =
          load(run.scales + p * run.stored_stride + (first_vector + v) * kVectorBytes);
      float* const own = pinned_address(to[p] + v * kLanes);
      UNROLL for (int r = 0; r < kRows; ++r)
          store(own + r * kPanel, load(own + r * kPanel) * scale);
    }
  }
}

// Adds to kVectors vectors of each panel's sums, from `first_vector` on. With kStreaming it reads
// the weights as they are stored, and otherwise with a line for each word.
template <class Weights, int kRows, int kVectors, int kPanels, int kFetches, bool kStreaming>
__attribute__((noinline)) void rotated_tile(const RotatedRun& run, int first_vector, float* sums,
                                            Prefetcher& shared) {
  using Sums = SumsOf<Weights>;
  constexpr size_t kStride = run_bytes(Weights::kBits);
  constexpr bool kOneBlock = Weights::kBlock == run_inputs(Weights::kBits);
  constexpr uint8_t kShift = Weights::kBits == 8 ? kByteShift : 0;
  const auto for_tile = [](auto body) INLINED {
    UNROLL for (int p = 0; p < kPanels; ++p) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        UNROLL for (int r = 0; r < kRows; ++r) body(p, r, v);
      }
    }
  };
  Prefetcher next = shared;
  const size_t apart = run.panel_stride, stored_apart = kStreaming ? apart : run.stored_stride;
  const std::byte* at = run.weights + first_vector * kVectorBytes;
  const std::byte* header = run.x;
  const std::byte* x = header + sizeof(RunHeader);
  const std::byte* const run_end = x + run.inputs * sizeof(typename Weights::Level);
  sums += first_vector * kLanes;
  do {
    const std::byte* const scales = at - first_vector * kVectorBytes / 2;
    if constexpr (kBlockScaleBytes<Weights> != 0) {
      at += kBlockScaleBytes<Weights>;
      UNROLL for (int p = 0; p < kPanels; ++p) {
        next.fetch<kStreaming, kStreaming, kPanels>(p, stored_apart);
      }
    }
    typename Sums::Sum sum[kPanels][kRows][kVectors];
    for_tile([&](int p, int r, int v) INLINED {
      sum[p][r][v] =
          typename Sums::Sum(repeat_word(header + r * kStride + offsetof(RunHeader, starts)));
    });
    const std::byte* const end = kOneBlock ? run_end : x + Weights::kBlock;
    do {
      // Many rows share each activation among the panels; few take the panels in turn.
      constexpr int kTogether = kStreaming ? 1 : kPanels;
      UNROLL for (int first = 0; first < kPanels; first += kTogether) {
        U8 weights[Weights::kWords][kTogether][kVectors];
        const auto read = [&](auto read_vector) INLINED {
          UNROLL for (int p = 0; p < kTogether; ++p) {
            UNROLL for (int v = 0; v < kVectors; ++v) {
              read_vector(p, v, at + (first + p) * apart + v * kVectorBytes);
            }
          }
        };
        UNROLL for (int p = first; p < first + kTogether; ++p) {
          next.fetch<kFetches, kStreaming, kPanels>(p, stored_apart);
        }
        if constexpr (kStreaming) {
          read([&](int p, int v, const std::byte* from) INLINED {
            Weights::decode(from,
                            [&](int word, U8 levels) INLINED { weights[word][p][v] = levels; });
          });
        }
        UNROLL for (int word = 0; word < Weights::kWords; ++word) {
          if constexpr (!kStreaming) {
            read([&](int p, int v, const std::byte* from) INLINED {
              // Pinned, or GCC would load them again for each row.
              weights[word][p][v] = pinned(U8(load<U8>(from + word * kPanelLine) ^ kShift));
            });
          }
          UNROLL for (int r = 0; r < kRows; ++r) {
            const I32 inputs = repeat_word(x + r * kStride + 4 * word);
            UNROLL for (int p = 0; p < kTogether; ++p) {
              Sums::add(sum[first + p][r], weights[word][p], inputs);
            }
          }
        }
      }
      at += (kStreaming ? Weights::kLines : Weights::kWords) * kPanelLine;
      x += 4 * Weights::kWords;
    } while (x != end);
    F32 exact[kPanels][kRows][kVectors];
    for_tile([&](int p, int r, int v)
                 INLINED { exact[p][r][v] = pinned(to_float(Sums::finish(sum[p][r][v]))); });
    add_block<Weights>(run, header, x == run_end, first_vector, sums, exact,
                       [&](int p, int v) INLINED {
                         return load_halves(scales + p * apart + v * kVectorBytes / 2);
                       });
    header += 4;
  } while (!kOneBlock && x != run_end);
  shared = next;
}

}  // namespace selfright::SELFRIGHT_ISA
