// All that differs between instruction sets. The build compiles the library once for each.
#pragma once

#include <stdint.h>

#if defined(ISA_AVX2) || defined(ISA_AVX512) || defined(ISA_AVX512VNNI)
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))

// A tile of rows by vectors is as much of a matmul's result as the registers hold.
#if defined(ISA_AVX512) || defined(ISA_AVX512VNNI)
constexpr int kLanes = 16, kFloatRows = 8, kFloatVectors = 3, kInt8Vectors = 3;
#elif defined(ISA_AVX2)
constexpr int kLanes = 8, kFloatRows = 6, kFloatVectors = 2, kInt8Vectors = 2;
#elif defined(ISA_DOTPROD)
constexpr int kLanes = 4, kFloatRows = 4, kFloatVectors = 4, kInt8Vectors = 3;
#else
constexpr int kLanes = 4, kFloatRows = 4, kFloatVectors = 2, kInt8Vectors = 2;
#endif
constexpr int kInt8Rows = 4;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));

// `dot` adds to each lane the products of its four weights, from 0 to 127, and its four signed
// activations. The sums' form is the instruction set's own, and `total` reads it.
#if defined(ISA_AVX512) || defined(ISA_AVX512VNNI)

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats square_root(Floats x) { return _mm512_sqrt_ps(x); }
#if defined(ISA_AVX512VNNI)
INLINE Words dot(Words sums, Words weights, Words activations) {
  return (Words)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)activations);
}
INLINE Ints total(Words sums) { return (Ints)sums; }
#else
INLINE Words dot(Words sums, Words weights, Words activations) {
  const __m512i pairs = _mm512_maddubs_epi16((__m512i)weights, (__m512i)activations);
  __m512i result = _mm512_add_epi16((__m512i)sums, pairs);
  asm("" : "+v"(result));  // As for AVX2.
  return (Words)result;
}
INLINE Ints total(Words sums) {
  return (Ints)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1));
}
#endif

#elif defined(ISA_AVX2)

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }
INLINE Words dot(Words sums, Words weights, Words activations) {
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)weights, (__m256i)activations);
  __m256i result = _mm256_add_epi16((__m256i)sums, pairs);
  asm("" : "+x"(result));  // Or the compiler reorders the sum, and runs out of registers.
  return (Words)result;
}
INLINE Ints total(Words sums) {
  return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}

#else

#if defined(__aarch64__)
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats square_root(Floats x) { return vsqrtq_f32(x); }
#else
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats square_root(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}
#endif

#if defined(ISA_DOTPROD)
INLINE Words dot(Words sums, Words weights, Words activations) {
  return (Words)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)activations);
}
INLINE Ints total(Words sums) { return (Ints)sums; }
#else
INLINE Words dot(Words sums, Words weights, Words activations) {
  using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));
  using Signed = int16_t __attribute__((vector_size(4 * kLanes)));
  const Halves even = (Halves)((Signed)((Halves)activations << 8) >> 8);
  const Halves odd = (Halves)((Signed)activations >> 8);
  return (Words)((Halves)sums + ((Halves)weights & 255) * even + ((Halves)weights >> 8) * odd);
}
INLINE Ints total(Words sums) { return ((Ints)(sums << 16) >> 16) + ((Ints)sums >> 16); }
#endif

#endif

// While it lives, subnormal numbers count as zero. On x86 each can cost a hundred cycles.
class FlushSubnormals {
#if defined(__SSE2__)
 public:
  FlushSubnormals() : before_(_mm_getcsr()) { _mm_setcsr(before_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(before_); }

 private:
  unsigned before_;
#endif
};
