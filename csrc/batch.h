// One step's rows: see Batch in backends/interface.py. Absent arrays are empty.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace selfright {

struct Cache;

struct Batch {
  using Ints = std::span<const int32_t>;

  struct Floats {
    const float* data = nullptr;
    size_t rows = 0;
    size_t width = 0;
  };

  int rows() const { return int(tokens.size()); }
  int sequences() const { return int(computed.size()); }
  const int32_t* pages_of(int sequence) const { return pages.data() + sequence * pages_width; }

  // Checks all but the caches' indices, and fills in `sequence_of` and `positions`.
  void prepare(int max_rows, int max_outputs);
  void check_pages(const Cache& cache) const;
  void check_states(const Cache& cache) const;

  Ints tokens;
  Ints row_starts;
  Ints computed;
  Ints pages;
  size_t pages_width = 0;
  Ints outputs;
  Ints rope_positions;
  Ints state_in;
  Ints state_out;
  Ints adapters;
  Ints embedded_rows;
  Floats embeddings;
  std::vector<Floats> inputs;

  std::vector<int32_t> sequence_of;  // per row
  std::vector<int32_t> positions;
};

// Throws unless each index is in [low, high).
void check_indices(Batch::Ints indices, int64_t low, int64_t high, const char* what);

}  // namespace selfright
