// The inner loops of a matmul. Each writes whole vectors, so its result needs room for them.
#pragma once

#include "rounding.h"

// Element `k` of line `i` is at `data + i * across + k * along`. A line is a row of the left
// operand, or `kLanes` columns of the right one.
struct Lines {
  const float* data;
  Size across, along;
};

struct Result {
  float* data;
  Size stride;
  bool adds;  // To what is there.
};

void multiply_floats(Lines a, Size rows, Lines b, Size vectors, Size depth, Result c);

// `a_step` groups lie between one `kLanes` rows and the next. The columns' groups lie side by side.
void multiply_int8(const ActivationGroup* a, Size a_step, Size rows, const WeightGroup* b,
                   Size vectors, Size groups, Result c);
