// Rows of rotated activations times panels of rotated weights, a run of inputs at a time.
//
// A block's integer sum is exact, and blocks are added in order, so every route gives the same
// bits.
#pragma once

#include "kernels/winograd_tile.h"

namespace selfright::SELFRIGHT_ISA {

// Rows that take more than this would come from the last-level cache again for each panel, so this
// many panels share each run of them.
constexpr size_t kCachedRowBytes = 400 << 10;
constexpr int kSharingPanels = 4;

constexpr int kTilePanels = std::max(1, kWideVectors / kPanelVectors);

// Makes `run` read a copy with a line for each word, which many rows share.
template <class Weights, int kPanels>
void unpack_run(RotatedRun& run, Prefetcher& shared) {
  constexpr size_t kBytes = kRun / kStepInputs * Weights::kWords * kPanelLine +
                            kRun / kRotation * kBlockScaleBytes<Weights>;
  static thread_local Scratch scratch;
  std::byte* const unpacked = scratch.get<std::byte>(kPanels * kBytes);
  const size_t apart = run.panel_stride;
  const std::byte* from = run.weights;
  std::byte* to = unpacked;
  Prefetcher next = shared;
  for (int left = run.inputs; left > 0; left -= kRotation) {
    UNROLL for (int p = 0; p < kPanels; ++p) {
      std::memcpy(to + p * kBytes, from + p * apart, kBlockScaleBytes<Weights>);
    }
    from += kBlockScaleBytes<Weights>;
    to += kBlockScaleBytes<Weights>;
    for (int i = 0; i < kRotation; i += kStepInputs) {
      UNROLL for (int p = 0; p < kPanels; ++p) {
        next.fetch<1, false, kPanels>(p, apart);
        UNROLL for (int at = 0; at < kPanelLine; at += kVectorBytes) {
          Weights::decode(from + p * apart + at, [&](int word, U8 levels) INLINED {
            store(to + p * kBytes + word * kPanelLine + at, levels);
          });
        }
      }
      from += Weights::kLines * kPanelLine;
      to += Weights::kWords * kPanelLine;
    }
  }
  shared = next;
  run.weights = unpacked;
  run.panel_stride = kBytes;
}

// Adds one run to the sums of many rows, and meanwhile fetches the panels' next run. It calls
// before_tile(row, count) as it goes.
template <class Weights, int kPanels, class Before>
void multiply_run(RotatedRun run, int rows, float* sums, Before before_tile) {
  constexpr bool kUnpacks = Weights::kLines < Weights::kWords;
  // Products of bytes that are made in pairs need registers of their own.
  constexpr int kSpare = kPairedBytes && Weights::kBits == 8 ? 2 : 0;
  constexpr int kRows = kPanels == 1           ? std::max(2, kTileRows - kSpare)
                        : kByWinograd<Weights> ? kWinogradRows
                                               : kWideRows;
  // There are at least two passes over a step's lines.
  constexpr int kColumns = kPanelVectors / kTileVectors;
  constexpr int kFetches =
      kByWinograd<Weights> ? Weights::kWords / 2 : divide_up(Weights::kLines, kColumns);
  const size_t passes = kColumns * divide_up(rows, kRows);
  Prefetcher next(run.weights + stored_bytes<Weights>(run_inputs(Weights::kBits)),
                  stored_bytes<Weights>(run.inputs) + kPanelScaleBytes<Weights>,
                  run.inputs / kStepInputs * (kUnpacks + kFetches * passes));
  if constexpr (kByWinograd<Weights>) {
    unpack_for_winograd<Weights, kPanels>(run, next);
  } else if constexpr (kUnpacks) {
    unpack_run<Weights, kPanels>(run, next);
  }
  for_tiles<kRows>(rows, [&](int row, auto count) INLINED {
    before_tile(row, count());
    if constexpr (kByWinograd<Weights>) {
      winograd_tile<Weights, count(), kPanels>(run, sums + row * kPanel, next);
    } else {
      for (int v = 0; v < kPanelVectors; v += kTileVectors) {
        rotated_tile<Weights, count(), kTileVectors, kPanels, kFetches, false>(
            run, v, sums + row * kPanel, next);
      }
    }
    run.x += count() * run_bytes(Weights::kBits);
  });
}

// The rows are few enough to multiply the weights as they stream past. Several panels need at most
// kSideBySideRows rows.
template <class Weights>
void stream_run(const RotatedRun& run, int panels, int rows, float* sums) {
  constexpr int kFetches = Weights::kLines * kPanelLine / kCacheLine;
  const size_t bytes = stored_bytes<Weights>(run.inputs);
  Prefetcher next(run.weights + kStreamAhead / panels, bytes, bytes / kCacheLine);
  with_constant<kOnePassRows>(rows, [&](auto count) {
    with_constant<(count() <= kSideBySideRows ? kStreams : 1)>(panels, [&](auto streams) {
      rotated_tile<Weights, count(), kPanelVectors, streams(), kFetches, true>(run, 0, sums, next);
    });
  });
}

// Writes [panels][rows][32] sums, for some of `staged_rows` rows.
inline void rotated_product(const IntegerOperands& in, int staged_rows, int panels, int rows,
                            float* sums, const Destination& destination) {
  const size_t floats = rows * kPanel, apart = in.panel_stride;
  const int depth = in.layout.depth;
  with_rotated(in.layout, [&]<class Weights>(Weights) {
    const bool streams = rows <= kOnePassRows;
    const int together = !streams ? kTilePanels : rows <= kSideBySideRows ? kStreams : 1;
    for (int p = 0; streams && p < panels; ++p) destination.prefetch(p, 0, rows);
    constexpr int kScaleBytes = kPanelScaleBytes<Weights>, kInputs = run_inputs(Weights::kBits);
    for (int k = 0; k < depth; k += kInputs) {
      const bool last = k + kInputs >= depth;
      for (int p = 0; p < panels; p += together) {
        const std::byte* panel = in.panel + p * apart;
        const RotatedRun run{.weights = panel + kScaleBytes + stored_bytes<Weights>(k),
                             .panel_stride = apart,
                             .stored_stride = apart,
                             .sums_stride = floats,
                             .x = in.x + k / kInputs * staged_rows * in.stride,
                             .inputs = std::min(kInputs, depth - k),
                             .first = k == 0,
                             .scales = last && kScaleBytes > 0 ? panel : nullptr};
        if (streams) {
          stream_run<Weights>(run, std::min(together, panels - p), rows, sums + p * floats);
          continue;
        }
        with_constant<kTilePanels>(panels - p, [&](auto count) {
          multiply_run<Weights, count()>(run, rows, sums + p * floats,
                                         [&](int row, int tile_rows) INLINED {
                                           for (int i = 0; last && i < count(); ++i)
                                             destination.prefetch(p + i, row, tile_rows);
                                         });
        });
      }
    }
  });
}

}  // namespace selfright::SELFRIGHT_ISA
