#include <math.h>

#include "operators.h"

namespace {

// The weights' gradients add up over this many rows, and then over those parts in order.
constexpr Size kPartRows = 32;

// The mean of `term(index, left)` over a row's vectors.
template <class Term>
INLINE float mean(Size width, const Term& term) {
  Floats sum{};
  for (Size i = 0; i < width; i += kLanes) sum += first_lanes(term(i, width - i), width - i);
  return sum_of(sum) / static_cast<float>(width);
}

struct Normalized {
  INLINE Normalized(const float* x, Size width, bool centred, float epsilon) : x(x) {
    if (centred) centre = mean(width, *this);
    const float variance = mean(width, [&](Size i, Size left) {
      const Floats deviation = (*this)(i, left);
      return deviation * deviation;
    });
    inverse = 1 / sqrtf(variance + epsilon);
  }
  INLINE Floats operator()(Size i, Size left) const {
    return (load(x + i, left) - centre) * inverse;
  }

  const float* x;
  float centre = 0, inverse = 1;
};

Error check(const Tensor& x, const Tensor& scale) {
  REQUIRE(x.is<float>() && x.rank > 0 && x.width() > 0, "x must be float32, with some features");
  REQUIRE(scale.holds<float>(x.width()), "the scale must be float32, with one for each feature");
  return nullptr;
}

}  // namespace

Error norm(const Call& call) {
  const Tensor x = call.input(0), scales = call.input(1), shifts = call.input(2);
  TRY(check(x, scales));
  REQUIRE(!shifts.given || shifts.is_like(scales), "the shift must be like the scale");
  const Size width = x.width();
  const bool centred = call.integer("centred");
  const float epsilon = call.real("epsilon");
  float* y = nullptr;
  TRY(call.output(0, x, y));
  call.parallel_rows(x.rows(), width, [&](Size start, Size end) {
    const float *scale = scales.as<float>(), *shift = shifts.as<float>();
    for (Size row = start; row < end; ++row) {
      const Normalized unit(x.as<float>() + row * width, width, centred, epsilon);
      float* to = y + row * width;
      for (Size i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
        const Floats scaled = unit(i, left) * load(scale + i, left);
        store(to + i, shift ? scaled + load(shift + i, left) : scaled, left);
      }
    }
  });
  return nullptr;
}

Error norm_gradient(const Call& call) {
  const Tensor dys = call.input(0), x = call.input(1), scales = call.input(2);
  TRY(check(x, scales));
  REQUIRE(dys.is_like(x), "dy must be like x");
  const Size rows = x.rows(), width = x.width(), parts = ceil_div(rows, kPartRows);
  const Size padded = round_up(width, kLanes);
  const bool centred = call.integer("centred"), trained = call.wants(1);
  const float epsilon = call.real("epsilon");
  float *dxs = nullptr, *dscale = nullptr, *dshift = nullptr;
  TRY(call.output(0, x, dxs));
  if (trained) {
    TRY(call.output(1, scales, dscale));
    TRY(call.output(2, scales, dshift));
  }
  const Scratch<float> sums(call, trained * parts * 2 * padded);
  REQUIRE(sums.data, kNoMemory);
  call.parallel(parts, [&](Size part, Size /*thread*/) {
    float* own = trained ? sums.data + part * 2 * padded : nullptr;
    if (own) memset(own, 0, sizeof(float) * 2 * padded);
    for (Size row = part * kPartRows; row < min(rows, (part + 1) * kPartRows); ++row) {
      const Normalized unit(x.as<float>() + row * width, width, centred, epsilon);
      const float *dy = dys.as<float>() + row * width, *scale = scales.as<float>();
      const auto scaled = [=](Size i, Size left) {
        return load(dy + i, left) * load(scale + i, left);
      };
      const float common = centred ? mean(width, scaled) : 0;
      const float along =
          mean(width, [&](Size i, Size left) { return scaled(i, left) * unit(i, left); });
      float* dx = dxs + row * width;
      for (Size i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
        const Floats normalized = unit(i, left);
        store(dx + i, (scaled(i, left) - normalized * along - common) * unit.inverse, left);
        if (!own) continue;
        store(own + i, multiply_add(load(dy + i, left), normalized, load(own + i)));
        store(own + padded + i, load(dy + i, left) + load(own + padded + i));
      }
    }
  });
  for (Size i = 0; dscale && dshift && i < width; i += kLanes) {
    Floats of_scale{}, of_shift{};
    for (Size part = 0; part < parts; ++part) {
      of_scale += load(sums.data + part * 2 * padded + i);
      of_shift += load(sums.data + part * 2 * padded + padded + i);
    }
    store(dscale + i, of_scale, width - i);
    store(dshift + i, of_shift, width - i);
  }
  return nullptr;
}
