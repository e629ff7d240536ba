// The AVX-512 that the kernels use, in plain C++ by Intel's definitions, for any x86 processor.
#pragma once

#include <emmintrin.h>
#include <stdint.h>

// NOLINTBEGIN(bugprone-reserved-identifier): the names are Intel's.
using __m512 = float __attribute__((vector_size(64)));
using __m512i = int32_t __attribute__((vector_size(64)));

// These touch only their arguments. Inlined and checked, they would take minutes to compile.
#define STAND_IN inline __attribute__((noinline, no_sanitize("address", "undefined")))

STAND_IN __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int lane = 0; lane < 16; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
}

STAND_IN __m512 _mm512_sqrt_ps(__m512 x) {
  for (int lane = 0; lane < 16; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

// Each lane gains the products of four unsigned bytes of `a` and four signed bytes of `b`. The sum
// wraps around.
STAND_IN __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
  for (int lane = 0; lane < 16; ++lane) {
    auto sum = static_cast<uint32_t>(sums[lane]);
    for (int bit = 0; bit < 32; bit += 8)
      sum += static_cast<uint8_t>(a[lane] >> bit) * static_cast<int8_t>(b[lane] >> bit);
    sums[lane] = static_cast<int32_t>(sum);
  }
  return sums;
}
// NOLINTEND(bugprone-reserved-identifier)
