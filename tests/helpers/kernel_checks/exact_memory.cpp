// The runtime adds spare bytes to every allocation, where a short overrun would go unseen. Linked
// into a sanitized build, this forbids them, and fills the rest with NaN to show a read before a
// write. The build renames the library's own entry point.
#include "operators.h"

#undef RegisterCustomOps

// NOLINTNEXTLINE(bugprone-reserved-identifier): not every compiler has the header for this.
extern "C" void __asan_poison_memory_region(const volatile void* start, size_t bytes);
extern "C" ort::Status* register_kernels(ort::SessionOptions* options, const ort::ApiBase* base);

namespace {

#define PLACE(place, name, ...) name = (place),
enum class Place : uint16_t { ORT_FUNCTIONS(PLACE) };
#define PLACE_ALONE(place, ...) place,
constexpr size_t kPlaces[] = {ORT_FUNCTIONS(PLACE_ALONE)};
constexpr size_t kSpareBytes = 32, kMostFilled = size_t{1} << 22;

const ort::Function* theirs = nullptr;
ort::Function ours[kPlaces[sizeof kPlaces / sizeof *kPlaces - 1] + 1];

template <class... Arguments>
ort::Status* call_theirs(Place place, Arguments... arguments) {
  using Function = ort::Status* (*)(Arguments...);
  return reinterpret_cast<Function>(theirs[static_cast<size_t>(place)])(arguments...);
}

void fence(void* data, size_t bytes) {
  if (bytes == 0) return;
  memset(data, 0xff, min(bytes, kMostFilled));
  __asan_poison_memory_region(static_cast<char*>(data) + bytes, kSpareBytes);
}

ort::Status* allocate(ort::Allocator* allocator, size_t bytes, void** data) {
  ort::Status* failure = call_theirs(Place::AllocatorAlloc, allocator, bytes, data);
  if (!failure) fence(*data, bytes);
  return failure;
}

ort::Status* output(ort::Context* context, size_t index, const int64_t* shape, size_t rank,
                    ort::Value** value) {
  auto* failure = call_theirs(Place::KernelContext_GetOutput, context, index, shape, rank, value);
  if (failure || !*value) return failure;
  ort::ShapeInfo* info = nullptr;
  ort::Type type = ort::kAnyType;
  void* data = nullptr;
  ort::GetTensorTypeAndShape(*value, &info);
  ort::GetTensorElementType(info, &type);
  ort::ReleaseTensorTypeAndShapeInfo(info);
  ort::GetTensorMutableData(*value, &data);
  size_t bytes = type == ort::kInt8 ? 1 : type == ort::kInt16 ? 2 : 4;
  for (size_t axis = 0; axis < rank; ++axis) bytes *= shape[axis];
  fence(data, bytes);
  return nullptr;
}

}  // namespace

EXPORTED ort::Status* RegisterCustomOps(ort::SessionOptions* options, const ort::ApiBase* base) {
  ort::Status* failure = register_kernels(options, base);
  theirs = base->GetApi(ort::kVersion);
  for (const size_t place : kPlaces) ours[place] = theirs[place];
  ours[static_cast<size_t>(Place::AllocatorAlloc)] = reinterpret_cast<ort::Function>(allocate);
  ours[static_cast<size_t>(Place::KernelContext_GetOutput)] =
      reinterpret_cast<ort::Function>(output);
  ort::api = ours;
  return failure;
}
