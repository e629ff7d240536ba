#pragma once

#include "simd.h"

// Each activation is `x * gate(x)`.
struct Gate {
  Floats value, slope;
};

INLINE Gate sigmoid(Floats z, Floats dz) {
  const Floats odds = exponential(-magnitude(z)), larger = 1 / (1 + odds), smaller = odds * larger;
  return {z < 0 ? smaller : larger, larger * smaller * dz};
}
