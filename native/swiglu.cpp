#include "gate.h"
#include "operators.h"

namespace {

// The gates and the linear halves of `kLanes` pairs, as the formula takes them.
struct Pairs {
  Floats gates, linear;
  Ints gates_pass, linear_passes;  // Where no clamp stops a gradient.
  Gate gate;
};

class Problem {
 public:
  Error read(const Call& call, size_t first) {
    x = call.input(first);
    factors = call.input(first + 1);
    REQUIRE(x.is<float>() && x.rank > 0 && x.width() > 0 && x.width() % 2 == 0,
            "x must be float32, with pairs along its last axis");
    REQUIRE(factors.holds<float>(x.rows()), "the factors must be float32, with one for each row");
    width = x.width() / 2;
    alpha_ = call.real("alpha", 1);
    beta_ = call.real("beta");
    limit_ = call.real("limit", kInfinity);
    return nullptr;
  }

  INLINE Pairs at(Size row, Size column) const {
    const float* from = x.as<float>() + 2 * (row * width + column);
    const Size left = 2 * (width - column);
    float both[2 * kLanes];
    store(both, load(from, left));
    store(both + kLanes, left > kLanes ? load(from + kLanes, left - kLanes) : Floats{});
    Floats gates, linear;
    for (Size lane = 0; lane < kLanes; ++lane) {
      gates[lane] = both[2 * lane];
      linear[lane] = both[2 * lane + 1];
    }
    const Floats clamped = min(gates, splat(limit_));
    return {clamped, max(min(linear, splat(limit_)), splat(-limit_)) + beta_, ~(gates > limit_),
            ~(magnitude(linear) > limit_), sigmoid(clamped * alpha_, splat(alpha_))};
  }

  Tensor x, factors;
  Size width = 0;

 private:
  float alpha_ = 1, beta_ = 0, limit_ = kInfinity;
};

INLINE void store_pairs(float* to, Floats even, Floats odd, Size count) {
  float both[2 * kLanes];
  for (Size lane = 0; lane < kLanes; ++lane) {
    both[2 * lane] = even[lane];
    both[2 * lane + 1] = odd[lane];
  }
  store(to, load(both), 2 * count);
  if (2 * count > kLanes) store(to + kLanes, load(both + kLanes), 2 * count - kLanes);
}

}  // namespace

Error swiglu(const Call& call) {
  Problem p;
  TRY(p.read(call, 0));
  float* y = nullptr;
  TRY(call.output(0, p.x.with_width(p.width), y));
  call.parallel_rows(p.x.rows(), p.width, [&](Size start, Size end) {
    for (Size row = start; row < end; ++row) {
      const float factor = p.factors.as<float>()[row];
      for (Size i = 0; i < p.width; i += kLanes) {
        const Pairs a = p.at(row, i);
        store(y + row * p.width + i, a.gates * a.gate.value * a.linear * factor, p.width - i);
      }
    }
  });
  return nullptr;
}

Error swiglu_gradient(const Call& call) {
  const Tensor upstream = call.input(0);
  Problem p;
  TRY(p.read(call, 1));
  REQUIRE(upstream.is_like(p.x.with_width(p.width)), "dy must be like the output");
  float *dx = nullptr, *dfactors = nullptr;
  TRY(call.output(0, p.x, dx));
  TRY(call.output(1, p.factors, dfactors));
  call.parallel_rows(p.x.rows(), p.width, [&](Size start, Size end) {
    for (Size row = start; row < end; ++row) {
      const float factor = p.factors.as<float>()[row];
      Floats sum{};
      for (Size i = 0; i < p.width; i += kLanes) {
        const Pairs a = p.at(row, i);
        const Floats dy = load(upstream.as<float>() + row * p.width + i, p.width - i);
        const Floats curved = a.gates * a.gate.value, scaled = dy * factor;
        const Floats slope = multiply_add(a.gates, a.gate.slope, a.gate.value);
        sum = multiply_add(dy * curved, a.linear, sum);
        store_pairs(dx + 2 * (row * p.width + i),
                    a.gates_pass ? scaled * a.linear * slope : Floats{},
                    a.linear_passes ? scaled * curved : Floats{}, p.width - i);
      }
      dfactors[row] = sum_of(sum);
    }
  });
  return nullptr;
}
