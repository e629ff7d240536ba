// One run of an operator: its tensors, attributes, threads and working memory.
//
// Models are untrusted, so an operator checks every type and size before it reads anything.
#pragma once

#include "ort.h"
#include "simd.h"

// What is wrong, or null.
using Error = const char*;

#define REQUIRE(condition, message) \
  if (!(condition)) return (message)
#define TRY(step) \
  if (const Error error = (step)) return error

constexpr Error kNoMemory = "there is not enough memory";
// So that the product of two sizes cannot overflow.
constexpr Size kLongestAxis = Size{1} << 28;

template <class T>
constexpr ort::Type kTypeOf = ort::kAnyType;
template <>
inline constexpr ort::Type kTypeOf<float> = ort::kFloat;
template <>
inline constexpr ort::Type kTypeOf<uint8_t> = ort::kUint8;
template <>
inline constexpr ort::Type kTypeOf<int8_t> = ort::kInt8;
template <>
inline constexpr ort::Type kTypeOf<int16_t> = ort::kInt16;
template <>
inline constexpr ort::Type kTypeOf<int32_t> = ort::kInt32;
template <>
inline constexpr ort::Type kTypeOf<int64_t> = ort::kInt64;

struct Tensor {
  static constexpr int kMostAxes = 8;

  bool given = false;
  ort::Type type = ort::kAnyType;  // It stays so if the axes are too many or too long.
  const void* data = nullptr;
  int rank = 0;
  Size shape[kMostAxes] = {};

  template <class T>
  bool is() const {
    return type == kTypeOf<T>;
  }
  template <class T>
  bool holds(Size count) const {
    return is<T>() && size() == count;
  }
  template <class T>
  const T* as() const {
    return is<T>() ? static_cast<const T*>(data) : nullptr;
  }
  // As a matrix whose columns are the last axis.
  Size width() const { return rank ? shape[rank - 1] : 1; }
  Size rows() const;
  Size size() const { return rows() * width(); }
  Tensor with_width(Size width) const;
  bool is_like(const Tensor& other) const;
};

class Call {
 public:
  Call(const ort::KernelInfo* info, ort::Context* context);

  Tensor input(size_t index) const;
  bool wants(size_t output) const;
  template <class T>
  Error output(size_t index, const Tensor& like, T*& data) const {
    void* untyped = nullptr;
    const Error error = allocate_output(index, like, untyped);
    data = static_cast<T*>(untyped);
    return error;
  }

  // An attribute that is missing is zero, unless `otherwise`.
  Size integer(const char* name) const;
  float real(const char* name, float otherwise = 0) const;

  Size threads() const { return threads_; }
  // Runs `work(task, thread)` for each task. Which thread gets which task is not fixed.
  template <class Work>
  void parallel(Size tasks, const Work& work) const {
    Size next = 0;
    auto take_tasks = [&](Size thread) {
      [[maybe_unused]] const FlushSubnormals flush;
      for (Size task = 0; (task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < tasks;)
        work(task, thread);
    };
    const auto enter = [](void* function, size_t thread) {
      (*static_cast<decltype(take_tasks)*>(function))(static_cast<Size>(thread));
    };
    on_threads(min(tasks, threads_), enter, &take_tasks);
  }

  // Runs `work(start, end)` over the rows, in pieces that are worth a thread's while.
  template <class Work>
  void parallel_rows(Size rows, Size width, const Work& work) const {
    const Size step = ceil_div(1 << 14, max<Size>(width, 1));
    parallel(ceil_div(rows, step),
             [&](Size task, Size /*thread*/) { work(task * step, min(rows, (task + 1) * step)); });
  }

  ort::Allocator* allocator() const;

 private:
  Error allocate_output(size_t index, const Tensor& like, void*& data) const;
  void on_threads(Size count, void (*function)(void*, size_t), void* argument) const;

  const ort::KernelInfo* info_;
  ort::Context* context_;
  Size threads_;
};

// Uninitialized memory from the runtime's allocator. `data` is null if there is none to be had.
template <class T>
class Scratch {
 public:
  Scratch(const Call& call, Size count) : allocator_(call.allocator()) {
    size_t bytes = 0;
    void* memory = nullptr;
    if (allocator_ && !__builtin_mul_overflow(max<Size>(count, 1), sizeof(T), &bytes) &&
        ort::succeeded(ort::AllocatorAlloc(allocator_, bytes, &memory)))
      data = static_cast<T*>(memory);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    if (data) ort::succeeded(ort::AllocatorFree(allocator_, data));
    if (allocator_) ort::ReleaseAllocator(allocator_);
  }

  T* data = nullptr;

 private:
  ort::Allocator* allocator_;
};

inline ort::MemoryInfo* host_memory = nullptr;
