// Each expert that was chosen multiplies its own tokens, on all threads. The others are not read.
#include "gemm.h"
#include "operators.h"

namespace {

enum Input : uint8_t { kX, kMatrix, kScales, kZeros, kBias, kChosen };

class Experts {
 public:
  Error read(const Call& call) {
    const Tensor stored = call.input(kMatrix);
    REQUIRE(stored.rank == 3 && stored.size() > 0,
            "the matrix must have three axes, the first for the experts");
    count = stored.shape[0];
    height_ = stored.shape[1];
    transposed_ = call.integer("transB");
    if (call.input(kScales).given || call.input(kZeros).given) {
      TRY(Matrix::from_inputs(call, kMatrix, all_));
      REQUIRE(all_.rows() == count * height_, "N must count the rows of all the experts");
    } else {
      REQUIRE(stored.is<float>(), "the matrix must be float32, or have scales");
      all_ = Matrix(stored.as<float>(), stored.rows(), stored.width(), stored.width());
    }
    return nullptr;
  }

  Matrix operator[](Size expert) const {
    const Matrix own = all_.transposed().band(expert * height_, height_);
    return transposed_ ? own : own.transposed();
  }

  Size count = 0;

 private:
  Matrix all_;
  Size height_ = 0;
  bool transposed_ = false;
};

// A counting sort. Expert `e` gets the choices from `order[starts[e]]` to before the next one's.
Error sort_choices(const Tensor& chosen, Size experts, Size* starts, Size* order) {
  const int64_t* expert = chosen.as<int64_t>();
  memset(starts, 0, sizeof(Size) * (experts + 1));
  for (Size i = 0; i < chosen.size(); ++i) {
    REQUIRE(expert[i] >= 0 && expert[i] < experts, "a chosen expert does not exist");
    ++starts[expert[i]];
  }
  for (Size e = 0; e < experts; ++e) starts[e + 1] += starts[e];
  for (Size i = chosen.size() - 1; i >= 0; --i) order[--starts[expert[i]]] = i;
  return nullptr;
}

}  // namespace

Error expert_linear(const Call& call) {
  const Tensor x = call.input(kX), bias = call.input(kBias), chosen = call.input(kChosen);
  Experts experts;
  TRY(experts.read(call));
  const Size depth = experts[0].rows(), width = experts[0].columns(), each = chosen.width();
  const bool sums = call.integer("sums"), rounds = call.integer("int8");
  REQUIRE(chosen.is<int64_t>() && chosen.rank > 0 && chosen.rank < Tensor::kMostAxes && each > 0,
          "the chosen experts must be int64, with some for each token");
  REQUIRE(x.is<float>() && x.width() == depth && x.rows() == (sums ? each : 1) * chosen.rows(),
          "x must be float32, and fit the matrix and the chosen experts");
  REQUIRE(!bias.given || bias.holds<float>(experts.count * width),
          "the bias must be float32, with a row for each expert");
  const Scratch<Size> starts(call, experts.count + 1), order(call, chosen.size());
  REQUIRE(starts.data && order.data, kNoMemory);
  TRY(sort_choices(chosen, experts.count, starts.data, order.data));
  Size most = 0;
  for (Size e = 0; e < experts.count; ++e) most = max(most, starts.data[e + 1] - starts.data[e]);

  Tensor result = chosen;
  result.rank += !sums;
  float* y = nullptr;
  TRY(call.output(0, result.with_width(width), y));
  const Scratch<float> gathered(call, most * depth), product(call, most * width);
  const Scratch<ActivationGroup> rounded(call, rounds ? groups_for(most, depth) : 0);
  REQUIRE(gathered.data && product.data && rounded.data, kNoMemory);
  if (sums && most) memset(y, 0, sizeof(float) * chosen.rows() * width);
  for (Size e = 0; e < experts.count; ++e) {
    const Size* own = order.data + starts.data[e];
    const Size rows = starts.data[e + 1] - starts.data[e];
    for (Size i = 0; i < rows; ++i)
      memcpy(gathered.data + i * depth, x.as<float>() + (sums ? own[i] : own[i] / each) * depth,
             sizeof(float) * depth);
    Gemm gemm;
    gemm.a = Matrix(gathered.data, rows, depth, depth);
    gemm.b = experts[e];
    gemm.bias = bias.given ? bias.as<float>() + e * width : nullptr;
    gemm.y = product.data;
    if (rounds) {
      round_rows(call, gemm.a, rounded.data);
      gemm.rounded = rounded.data;
    }
    TRY(run(call, gemm));
    for (Size i = 0; i < rows; ++i) {
      if (sums) {
        add_to(product.data + i * width, width, y + own[i] / each * width);
      } else {
        memcpy(y + own[i] * width, product.data + i * width, sizeof(float) * width);
      }
    }
  }
  return nullptr;
}
