#include "call.h"

Size Tensor::rows() const {
  Size count = 1;
  for (int axis = 0; axis + 1 < rank; ++axis) count *= shape[axis];
  return count;
}

Tensor Tensor::with_width(Size width) const {
  Tensor other = *this;
  other.rank = max(rank, 1);
  other.shape[other.rank - 1] = width;
  return other;
}

bool Tensor::is_like(const Tensor& other) const {
  return type == other.type && rank == other.rank && memcmp(shape, other.shape, sizeof shape) == 0;
}

namespace {

// An empty tensor takes no memory, so its other axes may be of any length.
bool is_of_sane_size(const Tensor& tensor) {
  Size count = 1;
  for (int axis = 0; axis < tensor.rank; ++axis)
    if (__builtin_mul_overflow(count, max<Size>(tensor.shape[axis], 1), &count)) return false;
  return count < Size{1} << 34;
}

}  // namespace

Call::Call(const ort::KernelInfo* info, ort::Context* context)
    : info_(info), context_(context), threads_(min<Size>(max<Size>(integer("threads"), 1), 1024)) {}

Tensor Call::input(size_t index) const {
  using ort::succeeded;
  Tensor tensor;
  size_t count = 0, rank = 0;
  ort::Value* value = nullptr;
  ort::ShapeInfo* info = nullptr;
  void* data = nullptr;
  if (!succeeded(ort::KernelContext_GetInputCount(context_, &count)) || index >= count ||
      !succeeded(ort::KernelContext_GetInput(context_, index, &value)) || !value)
    return tensor;
  tensor.given = true;
  if (!succeeded(ort::GetTensorTypeAndShape(value, &info))) return tensor;
  Tensor found = tensor;
  if (succeeded(ort::GetDimensionsCount(info, &rank)) && rank <= Tensor::kMostAxes &&
      succeeded(ort::GetDimensions(info, found.shape, rank)) &&
      succeeded(ort::GetTensorElementType(info, &found.type)) &&
      succeeded(ort::GetTensorMutableData(value, &data))) {
    found.rank = static_cast<int>(rank);
    found.data = data;
    if (is_of_sane_size(found)) tensor = found;
  }
  ort::ReleaseTensorTypeAndShapeInfo(info);
  return tensor;
}

bool Call::wants(size_t output) const {
  size_t count = 0;
  return ort::succeeded(ort::KernelContext_GetOutputCount(context_, &count)) && output < count;
}

Error Call::allocate_output(size_t index, const Tensor& like, void*& data) const {
  ort::Value* value = nullptr;
  REQUIRE(wants(index), "an output is missing");
  REQUIRE(is_of_sane_size(like), kNoMemory);
  const bool made =
      ort::succeeded(ort::KernelContext_GetOutput(context_, index, like.shape, like.rank, &value));
  REQUIRE(!made || value, "an output is missing");  // Its name is empty.
  REQUIRE(made && ort::succeeded(ort::GetTensorMutableData(value, &data)),
          "an output could not be allocated");
  return nullptr;
}

Size Call::integer(const char* name) const {
  Size value = 0;
  return ort::succeeded(ort::KernelInfoGetAttribute_int64(info_, name, &value)) ? value : 0;
}

float Call::real(const char* name, float otherwise) const {
  float value = 0;
  return ort::succeeded(ort::KernelInfoGetAttribute_float(info_, name, &value)) ? value : otherwise;
}

ort::Allocator* Call::allocator() const {
  ort::Allocator* found = nullptr;
  ort::succeeded(ort::KernelContext_GetAllocator(context_, host_memory, &found));
  return found;
}

void Call::on_threads(Size count, void (*function)(void*, size_t), void* argument) const {
  if (count < 2 ||
      !ort::succeeded(ort::KernelContext_ParallelFor(context_, function, count, 0, argument)))
    function(argument, 0);
}
