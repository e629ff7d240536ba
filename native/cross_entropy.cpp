// The head and its loss, a band of the vocabulary at a time.
//
// A token's gradient is the softmax's average of the weights, less its label's weights. Where the
// model is sure, the two nearly cancel. So the label stays out of the bands, and is never rounded.
#include <math.h>

#include "gemm.h"
#include "operators.h"

namespace {

enum Input : uint8_t { kHidden, kMatrix, kScales, kZeros, kBias, kLabels };

constexpr Size kBand = 1536;

// The other tokens' logits so far: `sum` and the row's gradient are in units of `exp(shift)`.
struct Others {
  float shift, sum;
};

void take_band(float* logits, Size count, Size label, Others& others, float* gradient, Size width) {
  if (label >= 0 && label < count) logits[label] = -kInfinity;
  const float shift = max(others.shift, largest_of(logits, count));
  if (shift > others.shift) {
    const float factor = expf(others.shift - shift);
    others = {shift, others.sum * factor};
    if (gradient) scale_by(gradient, width, factor);
  }
  others.sum += exponentiate(logits, count, shift);
}

// Returns the loss, and completes the gradient.
float take_label(const float* hidden, const Matrix& head, Size label, float bias, Others others,
                 float* gradient) {
  double logit = bias;
  for (Size k = 0; k < head.rows(); ++k) logit += double{hidden[k]} * head.at(k, label);
  const double shift = max<double>(logit, others.shift), unit = exp(others.shift - shift);
  const double rest = others.sum * unit, all = rest + exp(logit - shift);
  const auto to_average = static_cast<float>(unit / all), missed = static_cast<float>(rest / all);
  for (Size k = 0; gradient && k < head.rows(); ++k)
    gradient[k] = gradient[k] * to_average - missed * head.at(k, label);
  return static_cast<float>(log(all) + (shift - logit));
}

}  // namespace

Error linear_cross_entropy(const Call& call) {
  const Tensor hidden = call.input(kHidden), biases = call.input(kBias);
  const Tensor targets = call.input(kLabels);
  Matrix head;
  TRY(Matrix::from_inputs(call, kMatrix, head));
  const bool by_rows = call.integer("transB"), int8 = call.integer("int8");
  REQUIRE(by_rows || !call.input(kScales).given, "a quantized matrix needs transB");
  if (by_rows) head = head.transposed();
  const Size tokens = hidden.rows(), width = head.rows(), vocabulary = head.columns();
  REQUIRE(hidden.is<float>() && hidden.rank == 2 && hidden.width() == width && width > 0,
          "the hidden states must be a float32 matrix, as wide as the head");
  REQUIRE(!biases.given || biases.holds<float>(vocabulary),
          "the bias must be float32, with a number for each token of the vocabulary");
  REQUIRE(targets.holds<int64_t>(tokens) && targets.rank == 1,
          "the labels must be int64, with one for each hidden state");
  const int64_t* labels = targets.as<int64_t>();
  for (Size t = 0; t < tokens; ++t)
    REQUIRE(labels[t] >= 0 && labels[t] < vocabulary, "a label lies outside the vocabulary");
  float *losses = nullptr, *gradients = nullptr;
  TRY(call.output(0, targets, losses));
  if (call.wants(1)) TRY(call.output(1, hidden, gradients));
  if (tokens == 0) return nullptr;

  const Scratch<float> logits(call, tokens * min(kBand, vocabulary));
  const Scratch<Others> others(call, tokens);
  const Scratch<ActivationGroup> rounded_states(call, int8 * groups_for(tokens, width));
  const Scratch<ActivationGroup> rounded_powers(call, int8 * groups_for(tokens, kBand));
  REQUIRE(logits.data && others.data && rounded_states.data && rounded_powers.data, kNoMemory);
  for (Size t = 0; t < tokens; ++t) others.data[t] = {-__FLT_MAX__, 0};
  if (gradients) memset(gradients, 0, sizeof(float) * hidden.size());
  const auto gradient_of = [&](Size t) { return gradients ? gradients + t * width : nullptr; };
  const float* bias = biases.as<float>();

  Gemm forward, backward;
  forward.a = Matrix(hidden.as<float>(), tokens, width, width);
  forward.y = logits.data;
  backward.addend = backward.y = gradients;
  if (int8) {
    round_rows(call, forward.a, rounded_states.data);
    forward.rounded = rounded_states.data;
    backward.rounded = rounded_powers.data;
  }
  for (Size start = 0; start < vocabulary; start += kBand) {
    const Size count = min(kBand, vocabulary - start);
    forward.b = head.band(start, count);
    forward.bias = bias ? bias + start : nullptr;
    TRY(run(call, forward));
    call.parallel_rows(tokens, count, [&](Size first, Size end) {
      for (Size t = first; t < end; ++t)
        take_band(logits.data + t * count, count, labels[t] - start, others.data[t], gradient_of(t),
                  width);
    });
    if (!gradients) continue;
    backward.a = Matrix(logits.data, tokens, count, count);
    backward.b = forward.b.transposed();
    if (int8) round_rows(call, backward.a, rounded_powers.data);
    TRY(run(call, backward));
  }
  call.parallel_rows(tokens, width, [&](Size first, Size end) {
    for (Size t = first; t < end; ++t)
      losses[t] = take_label(hidden.as<float>() + t * width, head, labels[t],
                             bias ? bias[labels[t]] : 0, others.data[t], gradient_of(t));
  });
  return nullptr;
}
