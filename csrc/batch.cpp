#include "batch.h"

#include <algorithm>

#include "cache.h"
#include "check.h"

namespace selfright {

void check_indices(Batch::Ints indices, int64_t low, int64_t high, const char* what) {
  for (const int32_t index : indices) {
    check(index >= low && index < high, what, " ", index, " is not in [", low, ", ", high, ")");
  }
}

void Batch::prepare(const Needs& needs) {
  check(!tokens.empty() && tokens.size() <= size_t(needs.max_rows), "a batch has ", tokens.size(),
        " rows, but the program takes 1 to ", needs.max_rows);
  check(outputs.size() <= size_t(needs.max_outputs), "a batch has ", outputs.size(),
        " outputs, but the program takes at most ", needs.max_outputs);
  check(row_starts.size() == computed.size() + 1 && row_starts.front() == 0 &&
            row_starts.back() == rows(),
        "row_starts must run from 0 to the ", rows(), " rows, over ", sequences(), " sequences");
  check_indices(row_starts, 0, rows() + 1, "row start");
  check_indices(computed, 0, 1 << 30, "computed length");
  check_indices(outputs, 0, rows(), "output row");
  check_indices(embedded_rows, 0, rows(), "embedded row");
  check(embeddings.rows == embedded_rows.size(), "there are ", embeddings.rows, " embeddings for ",
        embedded_rows.size(), " embedded rows");
  check(rope_positions.empty() || rope_positions.size() == 3 * tokens.size(),
        "rope_positions must be [3, ", rows(), "]");
  check(adapters.empty() || adapters.size() == computed.size(),
        "adapters must name a slot for each of ", sequences(), " sequences");
  check_indices(adapters, -1, 1 << 16, "adapter slot");
  if (needs.tokens >= 0) {
    check_indices(tokens, 0, needs.tokens, "token");
    check(embedded_rows.empty() || embeddings.width == size_t(needs.embedding_width),
          "embeddings have a width of ", embeddings.width, ", not ", needs.embedding_width);
  }
  for (const auto& [name, width] : needs.input_widths) {
    check(inputs[name].rows == tokens.size() && inputs[name].width == size_t(width), "the input ",
          name, " must be [", rows(), ", ", width, "]");
  }

  sequence_of.resize(rows());
  positions.resize(rows());
  for (int sequence = 0; sequence < sequences(); ++sequence) {
    const int first = row_starts[sequence];
    check(first < row_starts[sequence + 1], "sequence ", sequence, " has no rows");
    for (int row = first; row < row_starts[sequence + 1]; ++row) {
      sequence_of[row] = sequence;
      positions[row] = computed[sequence] + row - first;
    }
  }
  if (needs.positions >= 0) check_indices(positions, 0, needs.positions, "position");
}

void Batch::check_pages(const Cache& cache, std::span<const int> windows) {
  check(pages.size() == windows.size() * sequences() * pages_width,
        "pages must have a row for each of ", sequences(), " sequences, in ", windows.size(),
        " table(s)");
  size_t row = 0;
  for (const int window : windows) {
    for (int sequence = 0; sequence < sequences(); ++sequence, ++row) {
      const size_t needed = positions[row_starts[sequence + 1] - 1] / cache.page_size + 1;
      check(needed <= pages_width, "sequence ", sequence, " needs ", needed, " pages, but lists ",
            pages_width);
      const Ints own = pages.subspan(row * pages_width, needed);
      const int first_seen = window ? std::max(0, computed[sequence] + 1 - window) : 0;
      check_indices(own.subspan(first_seen / cache.page_size), 0, cache.pages.entries(), "page");
      for (const int32_t page : own.subspan(computed[sequence] / cache.page_size)) {
        cache.pages.claim(page, fresh_memory);
      }
    }
  }
}

void Batch::check_encoder_pages(const Cache& cache) const {
  check(encoder_lengths.size() == computed.size() &&
            encoder_pages.size() == sequences() * encoder_pages_width,
        "cross-attention needs encoder_pages and encoder_lengths for each sequence");
  check_indices(encoder_lengths, 1, encoder_pages_width * cache.page_size + 1, "encoder length");
  for (int sequence = 0; sequence < sequences(); ++sequence) {
    const size_t needed = divide_up(encoder_lengths[sequence], cache.page_size);
    check_indices(encoder_pages.subspan(sequence * encoder_pages_width, needed), 0,
                  cache.pages.entries(), "encoder page");
  }
}

void Batch::check_states(const Cache& cache) {
  check(state_in.size() == computed.size() && state_out.size() == tokens.size(),
        "this model needs a state_in for each sequence and a state_out for each row");
  check(cache.states.entries() > 0, "this model needs state slots, but none is allocated");
  check_indices(state_in, -1, cache.states.entries(), "state slot");
  check_indices(state_out, -1, cache.states.entries(), "state slot");
  for (const int32_t slot : state_out) {
    if (slot >= 0) cache.states.claim(slot, fresh_memory);
  }
}

}  // namespace selfright
