// The kernels. `src/onnxtrain/ops` says what each one computes.
#pragma once

#include "call.h"

#ifdef _WIN32
#define EXPORTED extern "C" __declspec(dllexport)
#else
#define EXPORTED extern "C" __attribute__((visibility("default")))
#endif

Error linear(const Call& call);
Error linear_cross_entropy(const Call& call);
Error attention(const Call& call);
Error attention_gradient(const Call& call);
Error dense_attention(const Call& call);
Error dense_attention_gradient(const Call& call);
Error causal_conv(const Call& call);
Error delta_rule(const Call& call);
Error delta_rule_gradient(const Call& call);
Error expert_linear(const Call& call);
Error swiglu(const Call& call);
Error swiglu_gradient(const Call& call);
Error activation(const Call& call);
Error activation_gradient(const Call& call);
Error seeded_dropout(const Call& call);
Error norm(const Call& call);
Error norm_gradient(const Call& call);
Error narrow_to_int8(const Call& call);
Error narrow_to_int16(const Call& call);
Error widen(const Call& call);
