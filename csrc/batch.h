// One step's rows: see Batch in backends/interface.py. Absent arrays are empty.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace selfright {

class Cache;

// What a program asks of a batch: see Needs in ops/recording.py. A limit of -1 is none.
struct Needs {
  int max_rows;
  int max_outputs;
  int tokens = -1;
  int embedding_width = 0;
  int positions = -1;
  std::map<std::string, int> input_widths = {};
  std::vector<int> windows = {0};  // of each page table; 0 for none
};

struct Batch {
  using Ints = std::span<const int32_t>;

  struct Floats {
    const float* data = nullptr;
    size_t rows = 0;
    size_t width = 0;
  };

  int rows() const { return int(tokens.size()); }
  int sequences() const { return int(computed.size()); }

  // Checks all but the caches' indices, and fills in `sequence_of` and `positions`.
  void prepare(const Needs& needs);
  // These check, and list in `fresh_memory` what the batch is the first to write.
  void check_pages(const Cache& cache, std::span<const int> windows);
  void check_encoder_pages(const Cache& cache) const;
  void check_states(const Cache& cache);

  Ints tokens;
  Ints row_starts;
  Ints computed;
  Ints pages;
  size_t pages_width = 0;
  Ints encoder_pages;
  size_t encoder_pages_width = 0;
  Ints encoder_lengths;
  Ints outputs;
  Ints rope_positions;
  Ints state_in;
  Ints state_out;
  Ints adapters;
  Ints embedded_rows;
  Floats embeddings;
  std::map<std::string, Floats> inputs;

  std::vector<int32_t> sequence_of;  // per row
  std::vector<int32_t> positions;
  std::vector<std::byte*> fresh_memory;  // for Region::make_huge
};

// Throws unless each index is in [low, high).
void check_indices(Batch::Ints indices, int64_t low, int64_t high, const char* what);

}  // namespace selfright
