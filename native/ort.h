// The part of ONNX Runtime's C API that we use. No PyPI package has its header.
// Its table of functions only grows, so a function's place in it never changes.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace ort {

constexpr uint32_t kVersion = 17;
constexpr int kInvalidArgument = 2, kOptional = 1, kArenaAllocator = 1;
enum Type : int {
  kAnyType = 0,
  kFloat = 1,
  kUint8 = 2,
  kInt8 = 3,
  kInt16 = 5,
  kInt32 = 6,
  kInt64 = 7
};

struct Status;
struct Value;
struct Context;
struct KernelInfo;
struct ShapeInfo;
struct Allocator;
struct MemoryInfo;
struct Domain;
struct SessionOptions;
struct CustomOp;

// Each function's place, name, result and parameters.
#define ORT_FUNCTIONS(X)                                                                      \
  X(0, CreateStatus, Status*, int, const char*)                                               \
  X(26, CreateCustomOpDomain, Status*, const char*, Domain**)                                 \
  X(27, CustomOpDomain_Add, Status*, Domain*, const CustomOp*)                                \
  X(28, AddCustomOpDomain, Status*, SessionOptions*, Domain*)                                 \
  X(51, GetTensorMutableData, Status*, Value*, void**)                                        \
  X(60, GetTensorElementType, Status*, const ShapeInfo*, Type*)                               \
  X(61, GetDimensionsCount, Status*, const ShapeInfo*, size_t*)                               \
  X(62, GetDimensions, Status*, const ShapeInfo*, int64_t*, size_t)                           \
  X(65, GetTensorTypeAndShape, Status*, const Value*, ShapeInfo**)                            \
  X(69, CreateCpuMemoryInfo, Status*, int, int, MemoryInfo**)                                 \
  X(75, AllocatorAlloc, Status*, Allocator*, size_t, void**)                                  \
  X(76, AllocatorFree, Status*, Allocator*, void*)                                            \
  X(85, KernelInfoGetAttribute_float, Status*, const KernelInfo*, const char*, float*)        \
  X(86, KernelInfoGetAttribute_int64, Status*, const KernelInfo*, const char*, int64_t*)      \
  X(88, KernelContext_GetInputCount, Status*, const Context*, size_t*)                        \
  X(89, KernelContext_GetOutputCount, Status*, const Context*, size_t*)                       \
  X(90, KernelContext_GetInput, Status*, const Context*, size_t, Value**)                     \
  X(91, KernelContext_GetOutput, Status*, Context*, size_t, const int64_t*, size_t, Value**)  \
  X(93, ReleaseStatus, void, Status*)                                                         \
  X(99, ReleaseTensorTypeAndShapeInfo, void, ShapeInfo*)                                      \
  X(132, ReleaseAllocator, void, Allocator*)                                                  \
  X(217, CopyKernelInfo, Status*, const KernelInfo*, KernelInfo**)                            \
  X(218, ReleaseKernelInfo, void, KernelInfo*)                                                \
  X(237, HasSessionConfigEntry, Status*, const SessionOptions*, const char*, int*)            \
  X(253, KernelContext_GetAllocator, Status*, const Context*, const MemoryInfo*, Allocator**) \
  X(274, KernelContext_ParallelFor, Status*, const Context*, void (*)(void*, size_t), size_t, \
    size_t, void*)

using Function = void (*)();
inline const Function* api = nullptr;

#define ORT_DECLARE(place, name, Result, ...)                                   \
  template <class... Arguments>                                                 \
  Result name(Arguments... arguments) {                                         \
    return reinterpret_cast<Result (*)(__VA_ARGS__)>(api[place])(arguments...); \
  }
ORT_FUNCTIONS(ORT_DECLARE)
#undef ORT_DECLARE

inline bool succeeded(Status* status) {
  if (status) ReleaseStatus(status);
  return !status;
}

struct ApiBase {
  const Function* (*GetApi)(uint32_t version);
};

struct CustomOp {
  uint32_t version;
  Function CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  Type (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  Type (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  Function KernelCompute;
  void (*KernelDestroy)(void*);
  int (*GetInputCharacteristic)(const CustomOp*, size_t);
  int (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  Function variadic[4];
  Status* (*CreateKernelV2)(const CustomOp*, const Function*, const KernelInfo*, void**);
  Status* (*KernelComputeV2)(void*, Context*);
  Function InferOutputShapeFn, GetStartVersion, GetEndVersion;
};

}  // namespace ort
