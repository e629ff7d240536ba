#include "operators.h"

namespace {

INLINE Words rotated(Words x, int bits) { return x << bits | x >> (32 - bits); }

// MurmurHash3 of four bytes with a seed of zero, so that the masks equal the expansion's.
INLINE Words hashed(Words key) {
  Words hash = (rotated(rotated(key * 0xcc9e2d51U, 15) * 0x1b873593U, 13) * 5U + 0xe6546b64U) ^ 4U;
  hash = (hash ^ hash >> 16) * 0x85ebca6bU;
  hash = (hash ^ hash >> 13) * 0xc2b2ae35U;
  return hash ^ hash >> 16;
}

}  // namespace

Error seeded_dropout(const Call& call) {
  const Tensor x = call.input(0), seed = call.input(1);
  REQUIRE(x.is<float>(), "x must be float32");
  REQUIRE(seed.holds<int32_t>(1), "the seed must be one int32");
  const float ratio = call.real("ratio");
  REQUIRE(ratio >= 0 && ratio < 1, "the ratio must be at least 0 and less than 1");
  const float least = (ratio - 0.5F) * 0x1p32F, kept = 1 - ratio;
  const auto salt = static_cast<uint32_t>(*seed.as<int32_t>());
  float* y = nullptr;
  TRY(call.output(0, x, y));
  call.parallel_rows(x.size(), 1, [&](Size start, Size end) {
    for (Size i = start; i < end; i += kLanes) {
      const Words places = (Words)lane_numbers() + static_cast<uint32_t>(i);
      const Ints stays = to_floats((Ints)hashed(places ^ salt)) >= least;
      store(y + i, stays ? load(x.as<float>() + i, end - i) / kept : Floats{}, end - i);
    }
  });
  return nullptr;
}
