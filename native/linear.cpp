#include "gemm.h"
#include "operators.h"

namespace {

enum Input : uint8_t { kX, kMatrix, kScales, kZeros, kBias, kAddend, kLow, kUp };

constexpr Size kWide = 100;

Matrix as_matrix(const Tensor& x, bool flip) {
  const Matrix stored(x.as<float>(), x.rows(), x.width(), x.width());
  return flip ? stored.transposed() : stored;
}

}  // namespace

Error linear(const Call& call) {
  const Tensor x = call.input(kX), bias = call.input(kBias), addend = call.input(kAddend);
  const Tensor low = call.input(kLow), up = call.input(kUp);
  const bool flip_x = call.integer("transA");
  REQUIRE(x.is<float>() && (flip_x ? x.rank == 2 : x.rank > 0),
          "x must be float32, and have two axes if it is transposed");
  Gemm gemm;
  gemm.a = as_matrix(x, flip_x);
  TRY(Matrix::from_inputs(call, kMatrix, gemm.b));
  if (call.integer("transB")) gemm.b = gemm.b.transposed();
  REQUIRE(gemm.a.columns() == gemm.b.rows(), "the sizes of x and the matrix do not match");
  Tensor result = x.with_width(gemm.b.columns());
  if (flip_x) result.shape[0] = x.width();
  REQUIRE(!bias.given || bias.holds<float>(result.width()),
          "the bias must be float32, with a number for each column");
  REQUIRE(!addend.given || addend.is_like(result), "the addend must be like the result");
  if (low.given || up.given) {
    REQUIRE(low.is<float>() && up.is<float>() && up.rank == 2,
            "a low-rank branch needs two float32 matrices");
    gemm.low = as_matrix(low, false);
    gemm.up = as_matrix(up, call.integer("transUp"));
    REQUIRE(gemm.low.rows() == result.rows() && gemm.low.columns() == gemm.up.rows() &&
                gemm.up.columns() == result.width(),
            "the sizes of the low-rank branch do not match");
  }
  gemm.alpha = call.real("alpha", 1);
  gemm.bias = bias.as<float>();
  gemm.addend = addend.as<float>();
  TRY(call.output(0, result, gemm.y));
  if (result.size() == 0) return nullptr;
  if (!call.integer("int8")) {
    // Once, and not for each panel of columns again.
    const bool turns = flip_x && min(result.rows(), result.width()) >= kWide;
    const Scratch<float> turned(call, turns ? x.size() : 0);
    REQUIRE(turned.data, kNoMemory);
    if (turns) {
      copy_rows(call, gemm.a, turned.data);
      gemm.a = Matrix(turned.data, x.width(), x.rows(), x.rows());
    }
    return run(call, gemm);
  }
  const Scratch<ActivationGroup> rounded(call, groups_for(gemm.a.rows(), gemm.a.columns()));
  REQUIRE(rounded.data, kNoMemory);
  round_rows(call, gemm.a, rounded.data);
  gemm.rounded = rounded.data;
  return run(call, gemm);
}
