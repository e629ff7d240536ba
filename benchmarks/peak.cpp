// The kernels' two inner operations with nothing around them: no load, no store, no scale.
#include "isa.h"

namespace {

constexpr int kSums = 12;

template <class Vector, class Step>
int64_t repeat(int64_t rounds, Step step) {
  Vector sums[kSums] = {}, a{}, b{};
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (Vector& sum : sums) {
#if defined(__aarch64__)
      asm volatile("" : "+w"(a), "+w"(sum));
#else
      asm volatile("" : "+v"(a), "+v"(sum));  // So that nothing is computed once for all.
#endif
      sum = step(sum, a, b);
    }
    asm volatile("" : "+m"(b));
  }
  return rounds * kSums * kLanes;
}

}  // namespace

// Each returns the number of multiplications and additions that it did.
extern "C" __attribute__((visibility("default"))) int64_t integers(int64_t rounds) {
  return 8 * repeat<Words>(rounds, [](Words sum, Words a, Words b) { return dot(sum, a, b); });
}

extern "C" __attribute__((visibility("default"))) int64_t floats(int64_t rounds) {
  const auto step = [](Floats sum, Floats a, Floats b) { return multiply_add(a, b, sum); };
  return 2 * repeat<Floats>(rounds, step);
}
