// Saved activations as integers, with a scale for each block of the last axis.
#include "operators.h"

namespace {

constexpr Size kBlock = 32;

template <class Code>
Error narrow(const Call& call) {
  const Tensor input = call.input(0);
  REQUIRE(input.is<float>() && input.rank > 0 && input.width() % kBlock == 0,
          "x must be float32, with whole blocks of 32 along its last axis");
  Code* all_codes = nullptr;
  float* all_scales = nullptr;
  TRY(call.output(0, input, all_codes));
  TRY(call.output(1, input.with_width(input.width() / kBlock), all_scales));
  call.parallel_rows(input.size() / kBlock, kBlock, [&](Size start, Size end) {
    constexpr float kMost = (1 << (8 * sizeof(Code) - 1)) - 1;
    const float* __restrict x = input.as<float>();
    Code* __restrict codes = all_codes;
    // A lane for each block, so that one division serves them all.
    for (Size first = start; first < end; first += kLanes) {
      const Size count = min<Size>(kLanes, end - first);
      Ints tops[kLanes] = {}, top{};  // As integers, NaN is the largest.
      for (Size b = 0; b < count; ++b)
        for (Size i = 0; i < kBlock; i += kLanes)
          tops[b] = max(tops[b], (Ints)magnitude(load(x + (first + b) * kBlock + i)));
      for (Size i = 0; i < kLanes; i += 4) {
        Ints parts[4];
        load_transposed(reinterpret_cast<const int32_t*>(tops) + i, sizeof(Ints), parts);
        for (const Ints& part : parts) top = max(top, part);
      }
      const auto largest = (Floats)top;
      store(all_scales + first, largest / kMost, count);
      float factors[kLanes];
      store(factors, largest < 1e-30F ? Floats{} : kMost / largest);
      for (Size b = 0; b < count; ++b) {
        const Size at = (first + b) * kBlock;
        for (Size i = at; i < at + kBlock; ++i)
          codes[i] = static_cast<Code>(__builtin_bit_cast(int32_t, x[i] * factors[b] + kRounder));
      }
    }
  });
  return nullptr;
}

template <class Code>
void widen(const Call& call, const Code* codes, const float* scales, Size blocks, float* y) {
  call.parallel_rows(blocks, kBlock, [&](Size start, Size end) {
    const Code* __restrict from = codes;
    float* __restrict to = y;
    for (Size block = start; block < end; ++block) {
      const float scale = scales[block];
      for (Size i = block * kBlock; i < (block + 1) * kBlock; ++i)
        to[i] = static_cast<float>(from[i]) * scale;
    }
  });
}

}  // namespace

Error narrow_to_int8(const Call& call) { return narrow<int8_t>(call); }
Error narrow_to_int16(const Call& call) { return narrow<int16_t>(call); }

Error widen(const Call& call) {
  const Tensor codes = call.input(0), scales = call.input(1);
  const Size blocks = codes.size() / kBlock;
  REQUIRE((codes.is<int8_t>() || codes.is<int16_t>()) && codes.width() % kBlock == 0,
          "the codes must be int8 or int16, with whole blocks of 32 along their last axis");
  REQUIRE(scales.holds<float>(blocks), "the scales must be float32, with one for each block");
  float* y = nullptr;
  TRY(call.output(0, codes, y));
  if (codes.is<int8_t>()) {
    widen(call, codes.as<int8_t>(), scales.as<float>(), blocks, y);
  } else {
    widen(call, codes.as<int16_t>(), scales.as<float>(), blocks, y);
  }
  return nullptr;
}
