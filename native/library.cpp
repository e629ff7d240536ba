// What the runtime calls when it loads the library.
#include <stdio.h>
#include <stdlib.h>

#include "operators.h"

namespace {

struct Operator : ort::CustomOp {
  constexpr Operator(const char* name, Error (*run)(const Call&), size_t inputs, size_t outputs,
                     ort::Type result = ort::kFloat)
      : CustomOp{}, name(name), run(run), inputs(inputs), outputs(outputs), result(result) {}

  const char* name;
  Error (*run)(const Call&);
  size_t inputs, outputs;
  ort::Type result;  // Of the first output. The others are floats.
};

Operator operators[] = {
    {"Linear", linear, 8, 1},
    {"LinearCrossEntropy", linear_cross_entropy, 6, 2},
    {"CausalAttention", attention, 8, 1},
    {"CausalAttentionGradient", attention_gradient, 9, 3},
    {"DenseAttention", dense_attention, 4, 1},
    {"DenseAttentionGradient", dense_attention_gradient, 5, 3},
    {"CausalConv", causal_conv, 5, 1},
    {"DeltaRule", delta_rule, 8, 2},
    {"DeltaRuleGradient", delta_rule_gradient, 10, 6},
    {"ExpertLinear", expert_linear, 6, 1},
    {"SwiGLU", swiglu, 2, 1},
    {"SwiGLUGradient", swiglu_gradient, 3, 2},
    {"Activation", activation, 2, 1},
    {"ActivationGradient", activation_gradient, 3, 2},
    {"SeededDropout", seeded_dropout, 2, 1},
    {"Norm", norm, 3, 1},
    {"NormGradient", norm_gradient, 3, 3},
    {"NarrowToInt8", narrow_to_int8, 1, 2, ort::kInt8},
    {"NarrowToInt16", narrow_to_int16, 1, 2, ort::kInt16},
    {"Widen", widen, 2, 1},
};

struct Kernel {
  const Operator* op;
  ort::KernelInfo* info;
};

const Operator& own(const ort::CustomOp* op) { return *static_cast<const Operator*>(op); }

ort::Status* create(const ort::CustomOp* op, const ort::Function* /*api*/,
                    const ort::KernelInfo* info, void** made) {
  auto* kernel = static_cast<Kernel*>(calloc(1, sizeof(Kernel)));
  if (!kernel) return ort::CreateStatus(ort::kInvalidArgument, kNoMemory);
  kernel->op = &own(op);
  *made = kernel;
  return ort::CopyKernelInfo(info, &kernel->info);
}

ort::Status* compute(void* made, ort::Context* context) {
  const Kernel& kernel = *static_cast<Kernel*>(made);
  const Error error = kernel.op->run(Call(kernel.info, context));
  if (!error) return nullptr;
  char message[256];
  snprintf(message, sizeof message, "%s: %s.", kernel.op->name, error);
  return ort::CreateStatus(ort::kInvalidArgument, message);
}

void destroy(void* made) {
  ort::ReleaseKernelInfo(static_cast<Kernel*>(made)->info);
  free(made);
}

// The runtime is told to allow any inputs, and each operator checks its own.
void describe(ort::CustomOp& op) {
  using Op = const ort::CustomOp*;
  op.version = ort::kVersion;
  op.GetName = [](Op op) { return own(op).name; };
  op.GetExecutionProviderType = [](Op) { return "CPUExecutionProvider"; };
  op.GetInputType = [](Op, size_t) { return ort::kAnyType; };
  op.GetInputTypeCount = [](Op op) { return own(op).inputs; };
  op.GetOutputType = [](Op op, size_t index) { return index ? ort::kFloat : own(op).result; };
  op.GetOutputTypeCount = [](Op op) { return own(op).outputs; };
  op.GetInputCharacteristic =
      op.GetOutputCharacteristic = [](Op, size_t) { return ort::kOptional; };
  op.GetInputMemoryType = [](Op, size_t) { return 0; };
  op.CreateKernelV2 = create;
  op.KernelComputeV2 = compute;
  op.KernelDestroy = destroy;
}

// Sessions with the same operators share one, for as long as the process lives.
struct Choice {
  uint64_t chosen;  // A bit for each operator.
  ort::Domain* domain;
  Choice* next;
};
Choice* choices = nullptr;
static_assert(sizeof operators / sizeof *operators <= 64);

// Each operator adds to the time that a session takes to open, so the options name those it has.
uint64_t named_in(const ort::SessionOptions* options) {
  uint64_t chosen = 0;
  for (const Operator& op : operators) {
    char key[64];
    int is_named = 0;
    snprintf(key, sizeof key, "onnxtrain.%s", op.name);
    if (ort::succeeded(ort::HasSessionConfigEntry(options, key, &is_named)) && is_named)
      chosen |= uint64_t{1} << (&op - operators);
  }
  return chosen;
}

ort::Status* add_choice(uint64_t chosen) {
  ort::Domain* domain = nullptr;
  if (auto* failure = ort::CreateCustomOpDomain("onnxtrain", &domain)) return failure;
  for (const Operator& op : operators)
    if (chosen >> (&op - operators) & 1)
      if (auto* failure = ort::CustomOpDomain_Add(domain, &op)) return failure;
  auto* choice = static_cast<Choice*>(malloc(sizeof(Choice)));
  if (!choice) return ort::CreateStatus(ort::kInvalidArgument, kNoMemory);
  *choice = {chosen, domain, choices};
  choices = choice;
  return nullptr;
}

}  // namespace

// The caller holds Python's lock, so two calls never overlap.
EXPORTED ort::Status* RegisterCustomOps(ort::SessionOptions* options, const ort::ApiBase* base) {
  if (!host_memory) {
    ort::api = base->GetApi(ort::kVersion);
    if (auto* failure = ort::CreateCpuMemoryInfo(ort::kArenaAllocator, 0, &host_memory))
      return failure;
    for (Operator& op : operators) describe(op);
  }
  const uint64_t chosen = named_in(options);
  for (const Choice* choice = choices; choice; choice = choice->next)
    if (choice->chosen == chosen) return ort::AddCustomOpDomain(options, choice->domain);
  if (auto* failure = add_choice(chosen)) return failure;
  return ort::AddCustomOpDomain(options, choices->domain);
}
