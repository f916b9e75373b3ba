// A tile for CPUs that have twice as many integer adders as multipliers. By Winograd's identity,
//
//   w0 x0 + w1 x1 = (w0 + x1) (w1 + x0) - w0 w1 - x0 x1,
//
// two products become one, and two additions: the last terms are known for each output and each
// row. The sums are exact, so the bits are those of rotated_tile.h.
#pragma once

#include "kernels/rotated_tile.h"

namespace selfright::SELFRIGHT_ISA {

constexpr int kWinogradRows = 5;  // two words of two panels take the other registers

// A block as the tile reads it. Each array has the panels' vectors side by side.
template <class Weights, int kPanels>
struct WinogradBlock {
  static constexpr int kVectors = kPanels * kPanelVectors;

  F32 scales[kVectors];        // if the format has them for each block
  U32 own_products[kVectors];  // of each pair of words
  U8 words[Weights::kBlock / kStepInputs * Weights::kWords][kVectors];
};

// Makes `run` read an array of WinogradBlock.
template <class Weights, int kPanels>
void unpack_for_winograd(RotatedRun& run, Prefetcher& shared) {
  using Block = WinogradBlock<Weights, kPanels>;
  static thread_local Scratch scratch;
  Block* block = scratch.get<Block>(kRun / Weights::kBlock);
  const std::byte* from = std::exchange(run.weights, reinterpret_cast<std::byte*>(block));
  const size_t apart = run.panel_stride;
  const auto stored = [&](int v, int bytes) INLINED {
    return from + v / kPanelVectors * apart + v % kPanelVectors * bytes;
  };
  Prefetcher next = shared;
  for (int left = run.inputs; left > 0; left -= Weights::kBlock, ++block) {
    if constexpr (kBlockScaleBytes<Weights> != 0) {
      UNROLL for (int v = 0; v < Block::kVectors; ++v) {
        block->scales[v] = load_halves(stored(v, kVectorBytes / 2));
      }
      from += kBlockScaleBytes<Weights>;
    }
    I32 products[Block::kVectors][1] = {};
    auto* to = block->words;
    for (int steps = std::min(left, Weights::kBlock) / kStepInputs; steps > 0; --steps) {
      next.fetch<kPanels, false, kPanels>(0, apart);
      UNROLL for (int v = 0; v < Block::kVectors; ++v) {
        U8 even;
        Weights::decode(stored(v, kVectorBytes), [&](int word, U8 levels) INLINED {
          to[word][v] = levels;
          if (word % 2) SumsOf<Weights>::add(products[v], &even, I32(levels));
          even = levels;
        });
      }
      from += Weights::kLines * kPanelLine;
      to += Weights::kWords;
    }
    UNROLL for (int v = 0; v < Block::kVectors; ++v) block->own_products[v] = U32(products[v][0]);
  }
  shared = next;
}

template <class Weights, int kRows, int kPanels>
__attribute__((noinline)) void winograd_tile(const RotatedRun& run, float* sums,
                                             Prefetcher& shared) {
  using Block = WinogradBlock<Weights, kPanels>;
  using Levels = std::conditional_t<Weights::kBits == 12, U16, U8>;
  constexpr int kVectors = Block::kVectors;
  constexpr size_t kStride = run_bytes(Weights::kBits);
  constexpr bool kOneBlock = Weights::kBlock == run_inputs(Weights::kBits);
  // With about a third of the rows multiplied plainly, adders and multipliers are equally busy.
  constexpr auto is_plain = [](int r) { return r % 3 == 1; };
  Prefetcher next = shared;
  const size_t apart = run.stored_stride;
  const Block* block = reinterpret_cast<const Block*>(run.weights);
  const std::byte* header = run.x;
  const std::byte* x = header + sizeof(RunHeader);
  const std::byte* const run_end = x + run.inputs * sizeof(typename Weights::Level);
  do {
    I32 sum[kRows][kVectors][1];
    UNROLL for (int r = 0; r < kRows; ++r) {
      const size_t field =
          is_plain(r) ? offsetof(RunHeader, starts) : offsetof(RunHeader, winograd_starts);
      const U32 start = U32(repeat_word(header + r * kStride + field));
      UNROLL for (int v = 0; v < kVectors; ++v) {
        sum[r][v][0] = I32(is_plain(r) ? start : start - block->own_products[v]);
      }
    }
    const std::byte* const end = kOneBlock ? run_end : x + Weights::kBlock;
    const auto* words = block->words;
#pragma GCC unroll 1
    do {
      next.fetch<kPanels, false, kPanels>(0, apart);
      U8 first[kVectors], second[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        first[v] = pinned(words[0][v]);
        second[v] = pinned(words[1][v]);
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        const I32 x0 = pinned(repeat_word(x + r * kStride));
        const I32 x1 = pinned(repeat_word(x + r * kStride + 4));
        UNROLL for (int v = 0; v < kVectors; ++v) {
          const U8 left = is_plain(r) ? first[v] : U8(Levels(first[v]) + Levels(x1));
          const I32 right = is_plain(r) ? x0 : I32(Levels(second[v]) + Levels(x0));
          SumsOf<Weights>::add(sum[r][v], &left, right);
        }
        UNROLL for (int v = 0; v < kVectors; ++v) {
          if (is_plain(r)) SumsOf<Weights>::add(sum[r][v], second + v, x1);
        }
      }
      words += 2;
      x += 8;
    } while (x != end);
    F32 exact[kPanels][kRows][kPanelVectors];
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        exact[v / kPanelVectors][r][v % kPanelVectors] = pinned(to_float(sum[r][v][0]));
      }
    }
    add_block<Weights>(run, header, x == run_end, 0, sums, exact,
                       [&](int p, int v) INLINED { return block->scales[p * kPanelVectors + v]; });
    header += 4;
    ++block;
  } while (!kOneBlock && x != run_end);
  shared = next;
}

}  // namespace selfright::SELFRIGHT_ISA
