// A task is a band of channels, so that tokens which rows share get their sums in a fixed order.
#include "operators.h"
#include "rows.h"

namespace {

enum Input : uint8_t { kX, kTaps, kBias, kSlots, kOwners };

constexpr Size kBand = 512;

void add_product(const float* __restrict a, const float* __restrict b, Size count,
                 float* __restrict to) {
  for (Size i = 0; i < count; ++i) to[i] += a[i] * b[i];
}

}  // namespace

Error causal_conv(const Call& call) {
  const Tensor x = call.input(kX), taps = call.input(kTaps), bias = call.input(kBias);
  const Size channels = x.width(), count = taps.rows();
  REQUIRE(x.is<float>() && x.rank == 3 && channels > 0,
          "x must be float32, of shape [rows, length, channels]");
  REQUIRE(taps.is<float>() && taps.rank == 2 && taps.width() == channels,
          "the taps must be float32, of shape [count, channels]");
  REQUIRE(!bias.given || bias.holds<float>(channels),
          "the bias must be float32, with a number for each channel");
  const Scratch<Row> room(call, x.rows());
  Rows batch = {room.data};
  TRY(batch.read(x, call.input(kSlots), call.input(kOwners)));
  const bool transposed = call.integer("transposed");
  float* y = nullptr;
  TRY(call.output(0, x, y));
  call.parallel(ceil_div(channels, kBand), [&](Size band, Size /*thread*/) {
    const Size start = band * kBand, width = min(kBand, channels - start);
    for (Size token = 0; token < x.rows(); ++token) {
      float* to = y + token * channels + start;
      if (bias.given) {
        memcpy(to, bias.as<float>() + start, sizeof(float) * width);
      } else {
        memset(to, 0, sizeof(float) * width);
      }
    }
    for (const Row* row = batch.rows; row < batch.rows + batch.row_count; ++row) {
      for (Size position = row->first_query; position < row->length; ++position) {
        for (Size back = 0; back < min(count, position + 1); ++back) {
          const Size own = row->token(position) * channels + start;
          const Size earlier = row->token(position - back) * channels + start;
          add_product(x.as<float>() + (transposed ? own : earlier),
                      taps.as<float>() + (count - 1 - back) * channels + start, width,
                      y + (transposed ? earlier : own));
        }
      }
    }
  });
  return nullptr;
}
