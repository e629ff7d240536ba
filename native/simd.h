// Vector arithmetic, written once for every instruction set.
#pragma once

#include <string.h>

#include "isa.h"

using Size = int64_t;

constexpr float kInfinity = __builtin_inff(), kNaN = __builtin_nanf("");

constexpr Size ceil_div(Size a, Size b) { return (a + b - 1) / b; }
constexpr Size round_up(Size a, Size b) { return ceil_div(a, b) * b; }

// Both give `a` if either is NaN.
template <class T>
INLINE T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
INLINE T max(T a, T b) {
  return b > a ? b : a;
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Words splat(uint32_t x) { return x + Words{}; }

INLINE Ints lane_numbers() {
  Ints numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & INT32_MAX); }

INLINE Floats load(const float* from) {
  Floats x;
  memcpy(&x, from, sizeof x);
  return x;
}

INLINE void store(float* to, Floats x) { memcpy(to, &x, sizeof x); }

// These two touch no more than `count` elements.
INLINE Floats load(const float* from, Size count, float fill = 0) {
  if (count >= kLanes) return load(from);
  float part[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) part[lane] = lane < count ? from[lane] : fill;
  return load(part);
}

INLINE void store(float* to, Floats x, Size count) {
  if (count >= kLanes) return store(to, x);
  float part[kLanes];
  store(part, x);
  for (int lane = 0; lane < count; ++lane) to[lane] = part[lane];
}

// Zero in all but the first `count` lanes.
INLINE Floats first_lanes(Floats x, Size count) {
  return count >= kLanes ? x : lane_numbers() < static_cast<int>(count) ? x : Floats{};
}

INLINE float sum_of(Floats x) {
  for (int half = kLanes / 2; half; half /= 2)
    for (int lane = 0; lane < half; ++lane) x[lane] += x[lane + half];
  return x[0];
}

INLINE float max_of(Floats x) {
  float largest = x[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = max(largest, x[lane]);
  return largest;
}

// Adding this rounds a float below 2^22 to an integer, which its low bits then hold.
constexpr float kRounder = 12582912;

// Good to about 2e-7. It is zero below -87, and stops growing at 88.
INLINE Floats exponential(Floats x) {
  const Floats bounded = max(min(x, splat(88.0F)), splat(-87.0F));
  const Floats rounded = multiply_add(bounded, splat(1.44269504F), splat(kRounder));
  const Floats twos = rounded - kRounder;
  // The logarithm of 2 comes in two parts, the first so short that its product is exact.
  Floats rest = multiply_add(twos, splat(-0.693359375F), bounded);
  rest = multiply_add(twos, splat(2.12194440e-4F), rest);
  // Taylor's series in pairs of terms, which do not wait for each other.
  const auto pair = [&](float a, float b) { return multiply_add(rest, splat(b), splat(a)); };
  const Floats square = rest * rest;
  const Floats low = multiply_add(pair(0.5F, 1.0F / 6), square, rest);
  const Floats high =
      multiply_add(pair(1.0F / 720, 1.0F / 5040), square, pair(1.0F / 24, 1.0F / 120));
  const Floats series = multiply_add(high, square * square, low) + 1;
  return x < -87.0F ? Floats{} : series * (Floats)(((Words)rounded + 127) << 23);
}

// Replaces each `x` by `exp(x - shift)`, and returns their sum.
INLINE float exponentiate(float* x, Size count, float shift) {
  Floats sum{};
  for (Size i = 0; i < count; i += kLanes) {
    const Floats power = exponential(load(x + i, count - i, -kInfinity) - shift);
    store(x + i, power, count - i);
    sum += power;
  }
  return sum_of(sum);
}

// NaN is passed over.
INLINE float largest_of(const float* x, Size count) {
  Floats largest = splat(-kInfinity);
  for (Size i = 0; i < count; i += kLanes)
    largest = max(largest, load(x + i, count - i, -kInfinity));
  return max_of(largest);
}

INLINE void scale_by(float* x, Size count, float factor) {
  for (Size i = 0; i < count; ++i) x[i] *= factor;
}

INLINE void add_to(const float* __restrict from, Size count, float* __restrict to) {
  for (Size i = 0; i < count; ++i) to[i] += from[i];
}

namespace shuffles {

using Quad = uint32_t __attribute__((vector_size(16)));

template <int Quads>
INLINE auto stacked(const uint8_t* from, Size step) {
  if constexpr (Quads == 1) {
    Quad quad;
    memcpy(&quad, from, sizeof quad);
    return quad;
  } else {
    const auto a = stacked<Quads / 2>(from, step);
    const auto b = stacked<Quads / 2>(from + Quads / 2 * step, step);
    if constexpr (Quads == 2) {
      return __builtin_shufflevector(a, b, 0, 1, 2, 3, 4, 5, 6, 7);
    } else {
      return __builtin_shufflevector(a, b, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    }
  }
}

// The same shuffle within every four lanes. An index from `kLanes` on means `b`.
template <int I, int J, int K, int L, class Vector>
INLINE Vector in_quads(Vector a, Vector b) {
#define QUAD(n) I + (n), J + (n), K + (n), L + (n)
  if constexpr (sizeof a == 16) {
    return __builtin_shufflevector(a, b, QUAD(0));
  } else if constexpr (sizeof a == 32) {
    return __builtin_shufflevector(a, b, QUAD(0), QUAD(4));
  } else {
    return __builtin_shufflevector(a, b, QUAD(0), QUAD(4), QUAD(8), QUAD(12));
  }
#undef QUAD
}

}  // namespace shuffles

// Four words from each of `kLanes` rows, which are `stride` bytes apart. A lane gets one row.
template <class Vector>
INLINE void load_transposed(const void* from, Size stride, Vector* out) {
  using shuffles::in_quads;
  constexpr int kOther = kLanes;
  Words rows[4];
  for (Size i = 0; i < 4; ++i)
    rows[i] =
        shuffles::stacked<kLanes / 4>(static_cast<const uint8_t*>(from) + i * stride, 4 * stride);
  const Words a = in_quads<0, kOther, 1, kOther + 1>(rows[0], rows[1]);
  const Words b = in_quads<0, kOther, 1, kOther + 1>(rows[2], rows[3]);
  const Words c = in_quads<2, kOther + 2, 3, kOther + 3>(rows[0], rows[1]);
  const Words d = in_quads<2, kOther + 2, 3, kOther + 3>(rows[2], rows[3]);
  out[0] = (Vector)in_quads<0, 1, kOther, kOther + 1>(a, b);
  out[1] = (Vector)in_quads<2, 3, kOther + 2, kOther + 3>(a, b);
  out[2] = (Vector)in_quads<0, 1, kOther, kOther + 1>(c, d);
  out[3] = (Vector)in_quads<2, 3, kOther + 2, kOther + 3>(c, d);
}
