// The optimizer's passes over flat arrays. Python calls these directly, and checks the arrays.
#include "operators.h"

// `step` and `epsilon` have the bias corrections in them.
EXPORTED void onnxtrain_adamw(float* parameter, const float* gradient, float* mean, float* square,
                              Size count, double first, double second, double step, double epsilon,
                              double kept) {
  [[maybe_unused]] const FlushSubnormals flush;
  const auto all = [](double x) { return splat(static_cast<float>(x)); };
  for (Size i = 0, left = count; left > 0; i += kLanes, left -= kLanes) {
    const Floats g = load(gradient + i, left);
    const Floats m = all(first) * load(mean + i, left) + all(1 - first) * g;
    const Floats v = all(second) * load(square + i, left) + all(1 - second) * g * g;
    const Floats change = m / (square_root(v) + all(epsilon)) * all(step);
    store(mean + i, m, left);
    store(square + i, v, left);
    store(parameter + i, load(parameter + i, left) * all(kept) - change, left);
  }
}
