// Attention: cuts a batch into blocks of query rows, and long contexts among the threads.
#include <cmath>

#include "kernels/attention_span.h"
#include "operation.h"

namespace selfright::SELFRIGHT_ISA {

// Query rows that pass over a span while it is in cache; twice as many, if that leaves each thread
// kAmpleBlocks.
constexpr int kBlockRows = 48;
constexpr int kAmpleBlocks = 16;
// With fewer rows, a span's time is that of reading it, which each further block would do again.
constexpr int kLeastBlockHeads = 4;
constexpr int kLeastWidenedRows = 3 * kWideRows;
constexpr size_t kMostSplitBytes = size_t{32} << 20;

struct Attention {
  auto fields() { return std::tie(heads, kv_heads, head_dim, scale, window); }

  int heads;
  int kv_heads;
  int head_dim;
  float scale;
  int window = 0;
  bool chunked = false;
  const float* sinks = nullptr;
  std::span<const float> distance_bias = {};
  View ahead = {};  // for each row, how many later tokens it sees
  // The positions that each row sees, in a latent layer. Spans then divide this list.
  View selected = {};
  Batch::Ints lengths = {};  // if given, all of a sequence's rows see that many tokens
};

template <class Cached>
class AttentionPass {
 public:
  // If `k` is given, it and `v` are written to the cache before they are read.
  AttentionPass(ThreadPool& pool, const Batch& batch, const PagedLayer& layer,
                const Attention& spec, View q, View k, View v, View out)
      : pool_(pool),
        batch_(batch),
        layer_(layer),
        spec_(spec),
        q_(q),
        k_(k),
        v_(v),
        out_(out),
        stride_(Partial::floats(layer)) {
    const int group = spec.heads / spec.kv_heads;
    make_blocks(group);
    // Threads that would have no span share a KV head's query heads out.
    int cuts =
        std::min(int(pool.threads() / std::max<size_t>(spans_, 1)), group / kLeastBlockHeads);
    while (cuts > 1 && group % cuts != 0) --cuts;
    if (cuts > 1) make_blocks(group / cuts);
    tasks_write_ = k.data && cuts <= 1 && !spec.selected.data && batch.rows() == batch.sequences();
  }

  void run() const {
    if (k_.data && !tasks_write_) write_rows<Cached>(pool_, batch_, layer_, k_, v_);
    const size_t threads = pool_.threads();
    const bool split = threads > 1 && blocks_.size() < 8 * threads && spans_ > blocks_.size() &&
                       span_rows_ * stride_ * sizeof(float) <= kMostSplitBytes;
    static thread_local Scratch split_scratch;
    float* all_partials = split ? split_scratch.get<float>(span_rows_ * stride_) : nullptr;
    const auto partials_of = [&](const Block& block, int span) {
      return all_partials +
             (block.first_span_row + size_t(span - block.spans.first) * block.rows) * stride_;
    };
    pool_.run(split ? spans_ : 0, [&](size_t task) {
      const Block& block = std::partition_point(
          blocks_.begin(), blocks_.end(), [&](const Block& b) { return b.first_task <= task; })[-1];
      const int span = block.spans.first + int(task - block.first_task);
      attend_span(block, span, gather_queries(block), partials_of(block, span));
    });
    // Once the spans are done, any thread can merge any row.
    const int parts =
        split ? int(std::clamp<size_t>(threads / blocks_.size(), 1, block_heads_)) : 1;
    pool_.run(blocks_.size() * parts, [&](size_t task) {
      const Block& block = blocks_[task / parts];
      const int part = int(task % parts);
      const int first = block.rows * part / parts, end = block.rows * (part + 1) / parts;
      static thread_local Scratch scratch;
      float* merged = scratch.get<float>(2 * block.rows * stride_);
      const float* queries = split ? nullptr : gather_queries(block);
      for (int r = first; r < end; ++r) partial(merged, r).total() = 0;
      for (int span = block.spans.first; span < block.spans.end; ++span) {
        float* partials = split ? partials_of(block, span) : merged + block.rows * stride_;
        if (!split) attend_span(block, span, queries, partials);
        for (int r = first; r < end; ++r) partial(merged, r).merge(partial(partials, r));
      }
      for (int r = first; r < end; ++r) {
        const Partial result = partial(merged, r);
        float* to = head_of(out_, layer_.value_dim, block, r);
        float total = result.total();
        if (spec_.sinks) total += std::exp(spec_.sinks[query_head(block, r)] - result.peak());
        const float inverse = 1 / total;
        for_lanes(layer_.value_dim, [&](Lanes lanes) INLINED {
          lanes.store(to, load(result.data + lanes.index) * inverse);
        });
      }
    });
  }

 private:
  // Consecutive tokens of one sequence, with consecutive query heads that share one KV head.
  struct Block {
    int first_token;  // a row of the batch
    int rows;
    int first_head;
    int kv_head;
    Range context;
    Range spans;
    size_t first_task;
    size_t first_span_row;
  };

  void make_blocks(int heads) {
    block_heads_ = heads;
    blocks_.clear();
    spans_ = span_rows_ = 0;
    const int group = spec_.heads / spec_.kv_heads;
    const bool ample = size_t(batch_.rows()) * spec_.heads >=
                       size_t(2 * kBlockRows * kAmpleBlocks) * pool_.threads();
    const int block_tokens =
        spec_.selected.data ? 1 : std::max(1, (1 + ample) * kBlockRows / group);
    for (int sequence = 0; sequence < batch_.sequences(); ++sequence) {
      const int end = batch_.row_starts[sequence + 1];
      for (int head = 0; head < spec_.heads; head += heads) {
        for (int row = batch_.row_starts[sequence]; row < end; row += block_tokens) {
          const int tokens = std::min(block_tokens, end - row);
          const Range context = seen_by_any(row, tokens);
          const Range spans{context.first / kSpan, divide_up(context.end, kSpan)};
          const int count = spans.end - spans.first;
          blocks_.push_back(
              {row, tokens * heads, head, head / group, context, spans, spans_, span_rows_});
          spans_ += count;
          span_rows_ += size_t(count) * tokens * heads;
        }
      }
    }
  }

  Range seen_by(int row) const {
    if (!spec_.lengths.empty()) return {0, spec_.lengths[batch_.sequence_of[row]]};
    const int position = batch_.positions[row];
    if (spec_.selected.data) return {0, std::min(position + 1, spec_.selected.width)};
    const int later = batch_.row_starts[batch_.sequence_of[row] + 1] - 1 - row;
    const double wanted = spec_.ahead.data ? *spec_.ahead.row(row) : 0;
    const int ahead = wanted > 0 ? int(std::min<double>(wanted, later)) : 0;
    int earlier = layer_.window > 0 ? std::min(position, layer_.window - 1) : position;
    if (spec_.chunked && layer_.window > 0) earlier = position % layer_.window;
    return {position - earlier, position + 1 + ahead};
  }

  Range seen_by_any(int first_row, int rows) const {
    Range all = seen_by(first_row);
    for (int row = first_row + 1; row < first_row + rows; ++row) {
      const Range seen = seen_by(row);
      all = {std::min(all.first, seen.first), std::max(all.end, seen.end)};
    }
    return all;
  }

  DistanceBias bias_of(const Block& block, int row, int span) const {
    if (spec_.distance_bias.empty()) return {};
    const int radius = int(spec_.distance_bias.size() / spec_.heads / 2);
    return {spec_.distance_bias.data() + query_head(block, row) * (2 * radius + 1) + radius, radius,
            batch_.positions[block.first_token + row / block_heads_] - span * kSpan};
  }

  Partial partial(float* partials, int row) const { return {partials + row * stride_, stride_}; }

  size_t query_head(const Block& block, int row) const {
    return block.first_head + row % block_heads_;
  }

  float* head_of(View tensor, int width, const Block& block, int row) const {
    return tensor.row(block.first_token + row / block_heads_) + query_head(block, row) * width;
  }

  const float* gather_queries(const Block& block) const {
    static thread_local Scratch scratch;
    const int width = layer_.key_dim;
    const float scale = spec_.scale;
    float* queries = scratch.get<float>(size_t(block.rows) * width);
    // A token's heads lie together, and far from the next token's.
    const int floats = block_heads_ * width, outputs = block_heads_ * layer_.value_dim;
    for (int r = 0; r < block.rows; r += block_heads_) {
      prefetch_floats(head_of(q_, width, block, r), floats);
    }
    for (int r = 0; r < block.rows; r += block_heads_) {
      const float* from = head_of(q_, width, block, r);
      prefetch_floats<true>(head_of(out_, layer_.value_dim, block, r), outputs);
      for_lanes(floats, [&](Lanes lanes) INLINED {
        lanes.store(queries + size_t(r) * width, lanes.load(from) * scale);
      });
    }
    return queries;
  }

  // Copies one span of the selected tokens to a shelf of its own, where they are consecutive.
  Span<Cached> gather_span(const Block& block, const int32_t* pages, int index) const {
    static constexpr int32_t kPages[kShelf] = {0, 1, 2, 3, 4, 5, 6, 7};
    static thread_local Scratch scratch;
    PagedLayer copy = layer_;
    copy.page_size = kSpan / kShelf;
    copy.base = scratch.get<std::byte>(kShelf * copy.bytes());
    const Range tokens = block.context.within_span(index);
    const float* listed = spec_.selected.row(block.first_token) + index * kSpan;
    const int own = batch_.positions[block.first_token];
    const size_t bytes = sizeof(Cached) * layer_.row_width();
    for (int t = 0; t < tokens.end; ++t) {
      // The list is data, which nothing has checked.
      const int position = listed[t] >= 0 && listed[t] < float(own) ? int(listed[t]) : own;
      const StripPlace from = layer_.strip(pages, 0, position), to = copy.strip(kPages, 0, t);
      std::memcpy(to.values + t % kStrip * bytes, from.values + position % kStrip * bytes, bytes);
      if constexpr (sizeof(Cached) == 1) {
        to.scales[t % kStrip] = to.scales[kStrip + t % kStrip] = from.scales[position % kStrip];
      }
    }
    return {copy, {kPages, 0, tokens}, 0};
  }

  void attend_span(const Block& block, int index, const float* queries, float* partials) const {
    if (tasks_write_ && index == block.spans.end - 1) {
      write_row<Cached>(batch_, layer_, k_, v_, block.first_token, block.kv_head);
      if (const Block* next = &block + 1; &block != &blocks_.back()) {
        prefetch_head(layer_, k_, v_, next->first_token, next->kv_head);
        prefetch_floats(head_of(q_, layer_.key_dim, *next, 0), block_heads_ * layer_.key_dim);
        prefetch_for_write(batch_, layer_, next->first_token, next->kv_head);
      }
    }
    const Tokens following = &block == &blocks_.back() ? Tokens{} : tokens_of((&block)[1]);
    const auto span = spec_.selected.data
                          ? gather_span(block, tokens_of(block).pages, index)
                          : Span<Cached>(layer_, tokens_of(block), index, following);
    static thread_local Scratch ranges_scratch, biases_scratch;
    Range* const ranges = ranges_scratch.get<Range>(block.rows);
    DistanceBias* const biases = biases_scratch.get<DistanceBias>(block.rows);
    for (int r = 0, token = block.first_token; r < block.rows; r += block_heads_) {
      std::fill_n(ranges + r, block_heads_, seen_by(token++).within_span(index));
    }
    for (int r = 0; r < block.rows; ++r) biases[r] = bias_of(block, r, index);
    const auto attend = [&](int r, auto count) INLINED {
      span.template attend<count()>(queries + size_t(r) * layer_.key_dim, ranges + r, biases + r,
                                    partials + r * stride_, stride_);
    };
    if (block.rows >= kLeastWidenedRows) {
      span.attend_many(block.rows, queries, ranges, biases, partials, stride_);
    } else {
      for_tiles<kTileRows>(block.rows, attend);
    }
    // A row gives later rows' tokens a weight of zero, which does not cancel a NaN among them.
    for (int r = 0; ranges[r].end < ranges[block.rows - 1].end; ++r) {
      if (ranges[r].empty() || all_finite(partials + r * stride_, layer_.value_dim)) continue;
      attend(r, std::integral_constant<int, 1>());
    }
  }

  Tokens tokens_of(const Block& block) const {
    return {layer_.pages_of(batch_.sequence_of[block.first_token]), block.kv_head, block.context};
  }

  ThreadPool& pool_;
  const Batch& batch_;
  const PagedLayer& layer_;
  const Attention& spec_;
  const View q_;
  const View k_;
  const View v_;
  const View out_;
  const size_t stride_;
  int block_heads_ = 0;
  // In plain decoding, only one task reads a new token's KV head. It writes it, which saves a run.
  bool tasks_write_ = false;
  std::vector<Block> blocks_;
  size_t spans_ = 0;
  size_t span_rows_ = 0;
};

// Writes k and v to the cache, then attends. A latent layer's k is its whole row; v is unused.
void attend(ThreadPool& pool, const Batch& batch, const PagedLayer& layer, const Attention& spec,
            View q, View k, View v, View out) {
  with_cached(layer, [&]<class Cached>(Cached) {
    AttentionPass<Cached>(pool, batch, layer, spec, q, k, v, out).run();
  });
}

void paged_attention(Step& step, View q, View k, View v, Attention spec, const float* sinks,
                     std::span<const float> distance_bias, View ahead, bool chunked,
                     int /* value_dim, which the layer has too */, const PagedLayer& layer,
                     View out) {
  spec.chunked = chunked;
  spec.sinks = sinks;
  spec.distance_bias = distance_bias;
  spec.ahead = ahead;
  attend(step.pool, step.batch, layer, spec, q, k, v, out);
}
OPERATION(paged_attention);

void write_cache(Step& step, View k, View v, Attention, const std::string&, const PagedLayer& layer,
                 View) {
  with_cached(
      layer, [&]<class Cached>(Cached) { write_rows<Cached>(step.pool, step.batch, layer, k, v); });
}
OPERATION(write_cache);

PagedLayer in_encoder_pages(PagedLayer layer, const Batch& batch) {
  layer.page_table = batch.encoder_pages.data();
  layer.table_width = batch.encoder_pages_width;
  return layer;
}

void cross_attention(Step& step, View q, Attention spec, const std::string&, const PagedLayer& own,
                     View out) {
  const PagedLayer layer = in_encoder_pages(own, step.batch);
  spec.lengths = step.batch.encoder_lengths;
  with_cached(layer, [&]<class Cached>(Cached) {
    AttentionPass<Cached>(step.pool, step.batch, layer, spec, q, {}, {}, out).run();
  });
}
OPERATION(cross_attention);

void cross_scores(Step& step, View q, Attention spec, const std::string&, int head, int width,
                  const PagedLayer& own, View out) {
  const PagedLayer layer = in_encoder_pages(own, step.batch);
  with_cached(layer, [&]<class Cached>(Cached) {
    step.pool.run(q.rows, [&](size_t row) {
      const int sequence = step.batch.sequence_of[row];
      const int length = std::min(step.batch.encoder_lengths[sequence], width);
      for (int t = 0; t < length; t += kLanes) {
        const StripPlace strip = layer.strip(layer.pages_of(sequence), head, t);
        const Cached* keys = reinterpret_cast<const Cached*>(strip.keys) + t % kStrip;
        F32 sum = {};
        for (int d = 0; d < layer.key_dim; ++d) {
          sum = fma(splat(q.row(row)[d]), load_cached(keys + d * kStrip), sum);
        }
        if constexpr (sizeof(Cached) == 1) sum *= load(strip.scales + t % kStrip);
        for (int i = 0; i < std::min(kLanes, length - t); ++i) {
          out.row(row)[t + i] = sum[i] * spec.scale;
        }
      }
      std::fill(out.row(row) + length, out.row(row) + width, -kInfinity);
    });
  });
}
OPERATION(cross_scores);

// Each of the result's heads is a's head, then b's.
View join_heads(ThreadPool& pool, View a, View b, int heads, Scratch& scratch) {
  const View out = View::in(scratch, a.rows, a.width + b.width);
  const int a_width = a.width / heads, b_width = b.width / heads;
  pool.run(out.rows, [&](size_t row) {
    float* to = out.row(row);
    for (int head = 0; head < heads; ++head) {
      to = std::copy_n(a.row(row) + head * a_width, a_width, to);
      to = std::copy_n(b.row(row) + head * b_width, b_width, to);
    }
  });
  return out;
}

void latent_attention(Step& step, View q_latent, View q_rope, View latent, View k_rope, float scale,
                      View selected, PagedLayer layer, View out) {
  const int heads = q_latent.width / latent.width;
  static thread_local Scratch q_scratch, k_scratch;
  const View q = join_heads(step.pool, q_latent, q_rope, heads, q_scratch);
  const View k = join_heads(step.pool, latent, k_rope, 1, k_scratch);
  layer.value_dim = latent.width;
  Attention spec{heads, 1, k.width, scale};
  spec.selected = selected;
  attend(step.pool, step.batch, layer, spec, q, k, {}, out);
}
OPERATION(latent_attention);

}  // namespace selfright::SELFRIGHT_ISA
