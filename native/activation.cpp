#include "gate.h"
#include "operators.h"

namespace {

enum Curve : uint8_t { kSwish, kGelu, kTanhGelu };

template <Curve Kind>
INLINE Gate gate(Floats x, float alpha) {
  if constexpr (Kind == kSwish) {
    return sigmoid(x * alpha, splat(alpha));
  } else if constexpr (Kind == kTanhGelu) {
    constexpr float kLinear = 1.59576912F, kCubic = kLinear * 0.044715F;
    const Floats square = min(x * x, splat(1e4F));
    return sigmoid(x * (kLinear + kCubic * square), kLinear + 3 * kCubic * square);
  } else {
    // The normal distribution's tail, to 8e-8 (Abramowitz and Stegun, 26.2.17).
    const Floats density = 0.39894228F * exponential(-0.5F * x * x);
    const Floats t = 1 / multiply_add(magnitude(x), splat(0.2316419F), splat(1.0F));
    Floats series = splat(1.330274429F);
    constexpr float kTerms[] = {-1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F};
    for (const float term : kTerms) series = multiply_add(series, t, splat(term));
    const Floats tail = density * series * t;
    return {x < 0 ? tail : 1 - tail, density};
  }
}

// Calls `work(index, left, x, gate)` for each vector of the input.
template <Curve Kind, class Work>
void over_vectors(const Call& call, const Tensor& input, const Work& work) {
  const float alpha = call.real("alpha", 1);
  call.parallel_rows(input.size(), 1, [&, alpha](Size start, Size end) {
    const Work own = work;  // A copy, which no store can alias.
    const float* from = input.as<float>();
    Size i = start;
    // Two at once, since each is one long chain of operations that wait for each other.
    for (; i + 2 * Size{kLanes} <= end; i += 2 * Size{kLanes}) {
      const Floats x = load(from + i), next = load(from + i + kLanes);
      const Gate first = gate<Kind>(x, alpha), second = gate<Kind>(next, alpha);
      own(i, kLanes, x, first);
      own(i + kLanes, kLanes, next, second);
    }
    for (; i < end; i += kLanes) {
      const Floats x = load(from + i, end - i);
      own(i, end - i, x, gate<Kind>(x, alpha));
    }
  });
}

template <class Work>
Error with_curve(const Call& call, const Tensor& x, const Work& work) {
  const Size curve = call.integer("curve");
  if (curve == kSwish) {
    over_vectors<kSwish>(call, x, work);
  } else if (curve == kGelu) {
    over_vectors<kGelu>(call, x, work);
  } else {
    REQUIRE(curve == kTanhGelu, "the curve is not known");
    over_vectors<kTanhGelu>(call, x, work);
  }
  return nullptr;
}

Error check(const Tensor& x, const Tensor& factor) {
  REQUIRE(x.is<float>(), "x must be float32");
  REQUIRE(!factor.given || factor.is_like(x), "the factor must be like x");
  return nullptr;
}

}  // namespace

Error activation(const Call& call) {
  const Tensor input = call.input(0), factors = call.input(1);
  TRY(check(input, factors));
  const float* factor = factors.as<float>();
  float* y = nullptr;
  TRY(call.output(0, input, y));
  return with_curve(call, input, [=](Size i, Size left, Floats x, Gate gate) {
    const Floats curved = x * gate.value;
    store(y + i, factor ? curved * load(factor + i, left) : curved, left);
  });
}

Error activation_gradient(const Call& call) {
  const Tensor upstream = call.input(0), input = call.input(1), factors = call.input(2);
  TRY(check(input, factors));
  REQUIRE(upstream.is_like(input), "dy must be like x");
  REQUIRE(factors.given || !call.wants(1), "there are too many outputs for no factor");
  const float *dys = upstream.as<float>(), *factor = factors.as<float>();
  float *dx = nullptr, *dfactor = nullptr;
  TRY(call.output(0, input, dx));
  if (factors.given) TRY(call.output(1, input, dfactor));
  return with_curve(call, input, [=](Size i, Size left, Floats x, Gate gate) {
    Floats dy = load(dys + i, left);
    if (factor) {
      store(dfactor + i, dy * x * gate.value, left);
      dy *= load(factor + i, left);
    }
    store(dx + i, dy * multiply_add(x, gate.slope, gate.value), left);
  });
}
