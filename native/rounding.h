// Rounding a matmul's operands to integers, in groups of 32 along the axis that it sums over.
//
// AVX2 is fast only while a group's products add up in two halves of 16 bits. So a group's scale
// bounds the length of each half, as a vector, as well as its largest element. The two lengths'
// product then bounds the sum, by the Cauchy-Schwarz inequality: (252 + 2) * (127 + 2) < 2^15,
// where rounding adds at most 2 to a length. Every instruction set rounds in the same way.
#pragma once

#include "simd.h"

constexpr int kGroup = 32;
constexpr int kGroupWords = kGroup / 4;
constexpr uint32_t kEachByte = 0x01010101;
constexpr uint32_t kWeightOffset = 64;  // `dot` takes no negative weight.

// Each lane is a column. The words of every eight elements hold the even ones and then the odd
// ones, as the low and the high bits of 4-bit codes do.
struct WeightGroup {
  Words codes[kGroupWords];
  Floats scale;
};

// Each lane is a row.
struct ActivationGroup {
  Words codes[kGroupWords];
  Floats scale;
  Words start;  // Sums begin here, which cancels the weights' offset.
};

// Returns the scale, which is NaN if an element is not finite. An infinite scale could make a logit
// minus infinity, which a softmax passes over.
INLINE Floats round_group(const Floats* x, float most, float longest, uint32_t offset,
                          Words* codes) {
  Ints top{};  // As integers, NaN is the largest.
  for (int k = 0; k < kGroup; ++k) top = max(top, (Ints)magnitude(x[k]));
  const Floats largest = (Floats)top;
  const Floats inverse = largest < 1e-30F ? Floats{} : 1 / largest;
  Floats squares[2] = {};
#pragma GCC unroll 32
  for (int k = 0; k < kGroup; ++k) {
    const Floats unit = x[k] * inverse;
    squares[k / 4 % 2] += unit * unit;
  }
  const Floats steps = min(splat(most), longest / square_root(max(squares[0], squares[1])));
  const Floats factor = inverse * steps;
  const Floats rounder = splat(kRounder + static_cast<float>(offset));
  for (int word = 0; word < kGroupWords; ++word) {
    Words packed = (Words)splat(kRounder) * -0x101U;  // Its bits, as far as shifts keep them.
    for (int byte = 0; byte < 4; ++byte)
      packed += (Words)(x[word / 2 * 8 + word % 2 + 2 * byte] * factor + rounder) << (8 * byte);
    codes[word] = packed;
  }
  return largest > 1e37F ? splat(kNaN) : largest / steps;  // Its inverse would be zero.
}

INLINE void round_weights(const Floats* x, WeightGroup& group) {
  group.scale = round_group(x, 63, 127, kWeightOffset, group.codes);
}

INLINE void round_activations(const Floats* x, ActivationGroup& group) {
  group.scale = round_group(x, 127, 252, 128, group.codes);
  Words start{};
  for (Words& codes : group.codes) {
    codes ^= 128 * kEachByte;
    start = dot(start, splat(kWeightOffset * kEachByte), (Words)(-(Bytes)codes));
  }
  group.start = start;
}
