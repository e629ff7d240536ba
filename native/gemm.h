// A whole matmul on all threads. No element's arithmetic depends on how many there are.
#pragma once

#include "matrix.h"

// `y = alpha * a @ b + low @ up + bias + addend`, where the last three terms may be left out.
struct Gemm {
  Matrix a, b;
  const ActivationGroup* rounded = nullptr;  // `a` from `round_rows`, for int8 arithmetic.
  float alpha = 1;
  Matrix low, up;
  const float* bias = nullptr;
  const float* addend = nullptr;  // It may be `y`.
  float* y = nullptr;
};

Size groups_for(Size rows, Size columns);
void round_rows(const Call& call, const Matrix& a, ActivationGroup* rounded);
void copy_rows(const Call& call, const Matrix& a, float* rows);
Error run(const Call& call, const Gemm& gemm);
