// A convolution over time and frequency, as products with the patches of a few rows at a time.
#include "kernels/tiles.h"
#include "operation.h"

namespace selfright::SELFRIGHT_ISA {

constexpr int kTaps = 3;
constexpr int kPatchesAtOnce = 256;

void conv2d(Step& step, View x, Projection layer, Activation activation, int bands, int length,
            View out) {
  const int channels = layer.matrix->inputs / (kTaps * kTaps), outputs = layer.matrix->outputs;
  const int column = channels * bands, times = x.width / column, period = divide_up(length, times);
  const int out_bands = divide_up(bands, 2), patches = times / 2 * out_bands;  // of one row
  const int block = std::max(1, kPatchesAtOnce / patches);
  static thread_local Scratch input_scratch, sum_scratch;
  for (int first = 0; first < x.rows; first += block) {
    const int count = std::min(block, x.rows - first) * patches;
    const View inputs = View::in(input_scratch, count, layer.matrix->inputs);
    const View sums = View::in(sum_scratch, count, outputs);
    for_rows(step.pool, count, inputs.width, [&](int patch) {
      const int row = first + patch / patches;
      const int start = (row - step.batch.row_starts[step.batch.sequence_of[row]]) % period * times;
      for (int tap = 0; tap < kTaps * kTaps; ++tap) {
        const int band = 2 * (patch % out_bands) + tap / kTaps - 1;
        const int time = 2 * (patch % patches / out_bands) + tap % kTaps - 1;
        const bool inside = band >= 0 && band < bands && start + time >= 0 && start + time < length;
        const float* from = !inside    ? nullptr
                            : time < 0 ? x.row(row - 1) + (times - 1) * column + band
                                       : x.row(row) + time * column + band;
        float* to = inputs.row(patch) + tap;
        for (int c = 0; c < channels; ++c) to[c * kTaps * kTaps] = from ? from[c * bands] : 0;
      }
    });
    Product product{inputs, sums, layer, {}, activation};
    step.project({&product, 1});
    for_rows(step.pool, count / out_bands, outputs * out_bands, [&](int time) {
      float* to = out.row(first + time / (times / 2)) + time % (times / 2) * outputs * out_bands;
      for (int c = 0; c < outputs; ++c) {
        for (int band = 0; band < out_bands; ++band) *to++ = sums.row(time * out_bands + band)[c];
      }
    });
  }
}
OPERATION(conv2d);

}  // namespace selfright::SELFRIGHT_ISA
