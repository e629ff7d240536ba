// This compiles only if our declarations of the runtime's API match its own.
#include <onnxruntime_c_api.h>

#include "ort.h"

// A type as a call passes it: the runtime's name for ours, with enums as integers and no `const`.
template <class T>
struct Passed {
  using Type = T;
};
template <class T>
using AsPassed = typename Passed<T>::Type;
template <class T>
  requires(__is_enum(T))
struct Passed<T> {
  static_assert(sizeof(T) == sizeof(int));
  using Type = int;
};
template <class T>
struct Passed<T*> {
  using Type = AsPassed<T>*;
};
template <class T>
struct Passed<const T*> : Passed<T*> {};
template <class Result, class... Parameters, bool kNeverThrows>
struct Passed<Result(Parameters...) noexcept(kNeverThrows)> {
  using Type = AsPassed<Result>(AsPassed<Parameters>...);
};

#define RENAMED(ours, theirs) \
  template <>                 \
  struct Passed<ort::ours> : Passed<theirs> {}
RENAMED(Status, OrtStatus);
RENAMED(Value, OrtValue);
RENAMED(Context, OrtKernelContext);
RENAMED(KernelInfo, OrtKernelInfo);
RENAMED(ShapeInfo, OrtTensorTypeAndShapeInfo);
RENAMED(Allocator, OrtAllocator);
RENAMED(MemoryInfo, OrtMemoryInfo);
RENAMED(Domain, OrtCustomOpDomain);
RENAMED(SessionOptions, OrtSessionOptions);
RENAMED(CustomOp, OrtCustomOp);
template <>
struct Passed<const ort::Function*> : Passed<OrtApi*> {};

template <class A, class B>
constexpr bool kAlike = __is_same(AsPassed<A>, AsPassed<B>);

#define SAME_FUNCTION(place, name, Result, ...)                             \
  static_assert(offsetof(OrtApi, name) == (place) * sizeof(ort::Function)); \
  static_assert(kAlike<Result (*)(__VA_ARGS__), decltype(OrtApi::name)>);
namespace ort {
ORT_FUNCTIONS(SAME_FUNCTION)
}  // namespace ort

#define SAME_PLACE(Struct, field) \
  static_assert(offsetof(ort::Struct, field) == offsetof(Ort##Struct, field))
#define SAME_FIELD(Struct, field) \
  SAME_PLACE(Struct, field);      \
  static_assert(kAlike<decltype(ort::Struct::field), decltype(Ort##Struct::field)>)
SAME_FIELD(ApiBase, GetApi);
SAME_FIELD(CustomOp, version);
SAME_FIELD(CustomOp, GetName);
SAME_FIELD(CustomOp, GetExecutionProviderType);
SAME_FIELD(CustomOp, GetInputType);
SAME_FIELD(CustomOp, GetInputTypeCount);
SAME_FIELD(CustomOp, GetOutputType);
SAME_FIELD(CustomOp, GetOutputTypeCount);
SAME_FIELD(CustomOp, KernelDestroy);
SAME_FIELD(CustomOp, GetInputCharacteristic);
SAME_FIELD(CustomOp, GetOutputCharacteristic);
SAME_FIELD(CustomOp, GetInputMemoryType);
SAME_FIELD(CustomOp, CreateKernelV2);
SAME_FIELD(CustomOp, KernelComputeV2);
// These stay null.
SAME_PLACE(CustomOp, CreateKernel);
SAME_PLACE(CustomOp, KernelCompute);
SAME_PLACE(CustomOp, InferOutputShapeFn);
SAME_PLACE(CustomOp, GetStartVersion);
SAME_PLACE(CustomOp, GetEndVersion);
static_assert(offsetof(ort::CustomOp, variadic) == offsetof(OrtCustomOp, GetVariadicInputMinArity));
// The runtime reads the fields from here on only for versions after 17.
static_assert(sizeof(ort::CustomOp) == offsetof(OrtCustomOp, GetMayInplace) && ort::kVersion == 17);

#define SAME_VALUE(ours, theirs) static_assert(int{ort::ours} == int{theirs})
SAME_VALUE(kInvalidArgument, ORT_INVALID_ARGUMENT);
SAME_VALUE(kOptional, INPUT_OUTPUT_OPTIONAL);
SAME_VALUE(kArenaAllocator, OrtArenaAllocator);
SAME_VALUE(kAnyType, ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED);
SAME_VALUE(kFloat, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
SAME_VALUE(kUint8, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8);
SAME_VALUE(kInt8, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8);
SAME_VALUE(kInt16, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16);
SAME_VALUE(kInt32, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32);
SAME_VALUE(kInt64, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64);
static_assert(OrtMemTypeDefault == 0);  // `library.cpp` writes it as a number.
