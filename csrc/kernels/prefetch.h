// Fetches what a kernel reads next, a little at a time, so that memory and arithmetic overlap.
// A prefetch may run past the end of its buffer: it cannot fault.
#pragma once

#include "kernels/panel_groups.h"
#include "kernels/tiles.h"

namespace selfright::SELFRIGHT_ISA {

// How far ahead a single pass over the weights fetches them, over all its streams: memory's latency
// times its rate. CPUs with wider vectors are newer, and keep more reads in flight.
constexpr size_t kStreamAhead = kVectorBytes == 64 ? 6144 : kVectorBytes == 32 ? 2048 : 1536;

// Reading several distant places by turns gets more reads in flight, since the second-level cache
// fetches ahead for each of them. That has been measured only on Zen 3 and Ice Lake.
#ifdef SELFRIGHT_BFLOAT16_DOTS
constexpr int kStreams = 1;
#else
constexpr int kStreams = kVectorBytes >= 32 ? 4 : 1;
#endif
constexpr int kSideBySideRows = 2;  // more are bound by arithmetic

// Weights that a step reads once would push all else out of the caches, the engine's own code too.
// AMD's non-temporal fetch spares that at no cost, and only AMD's CPUs choose this build unasked.
#ifdef SELFRIGHT_BFLOAT16_DOTS
constexpr int kReadOnceLocality = 0;
#else
constexpr int kReadOnceLocality = 3;
#endif

// Into the second-level cache. Some columns of many rows lie far apart, where the CPU would not
// guess to fetch them. Inlined, or GCC finds that a call has no effect and drops it.
template <bool kToWrite = false>
INLINE void prefetch_floats(const float* from, int count) {
  for (int i = 0; i < count; i += kCacheLine / sizeof(float))
    __builtin_prefetch(from + i, kToWrite, 2);
}

// Covers `bytes` of weights in a known number of fetches.
struct Prefetcher {
  Prefetcher(const std::byte* from, size_t bytes, size_t fetches)
      : at(uintptr_t(from)), stride(std::min(kCacheLine, divide_up(bytes, fetches))) {}

  // With kCount streams that lie `apart`, call it at the turn of each: see fetch_ahead.
  template <int kFetches, bool kReadOnce = false, int kCount = 1>
  INLINE void fetch(int turn = 0, size_t apart = 0) {
    UNROLL for (int i = turn * kFetches; i < (turn + 1) * kFetches; ++i) {
      __builtin_prefetch(reinterpret_cast<const void*>(at + i % kCount * apart), 0,
                         kReadOnce ? kReadOnceLocality : 3);
      if (i % kCount == kCount - 1) at += stride;
    }
  }

  uintptr_t at;
  size_t stride;
};

// Call it at the turn of each of kCount streams of weights, which are read once and kBytes a turn.
// It fetches a line of each stream in rotation, which memory serves faster than runs of lines.
template <int kCount, int kBytes, class Position>
INLINE void fetch_ahead(int turn, Position position_of) {
  constexpr int kLines = kBytes / kCacheLine;
  UNROLL for (int i = turn * kLines; i < (turn + 1) * kLines; ++i) {
    const uintptr_t line = uintptr_t(position_of(i % kCount)) + i / kCount * kCacheLine;
    __builtin_prefetch(reinterpret_cast<const void*>(line + kStreamAhead / kCount), 0,
                       kReadOnceLocality);
  }
}

// Where a task's results go.
struct Destination {
  INLINE void prefetch(int panel, int first, int rows) const {
    for (const View& tensor : {residual, out}) {
      for (int r = first; tensor.data && r < first + rows; ++r) {
        prefetch_floats<true>(tensor.row(first_row + r) + panels[panel] * kPanel, kPanel);
      }
    }
  }

  View out;
  View residual;
  Panels panels = {};
  int first_row = 0;
};

// Covers a list of pieces in order. Memory serves one stream faster than neighbours side by side.
// The list's last piece is fetched again and again, so it should be one that is in the cache.
class Lookahead {
 public:
  struct Piece {
    const void* start;
    size_t bytes;
    bool last = false;
  };

  explicit Lookahead(const Piece* first) : piece_(first) { enter(); }

  template <size_t kBytes>
  INLINE void fetch() {
    UNROLL for (size_t i = 0; i < kBytes; i += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(at_ + i));
    }
    at_ += kBytes;
    if (at_ >= end_) [[unlikely]] {
      piece_ += !piece_->last;
      enter();
    }
  }

 private:
  INLINE void enter() {
    at_ = uintptr_t(piece_->start);
    end_ = at_ + piece_->bytes;
  }

  const Piece* piece_;
  uintptr_t at_;
  uintptr_t end_;
};

}  // namespace selfright::SELFRIGHT_ISA
