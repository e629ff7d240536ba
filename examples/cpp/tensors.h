// Named tensors, and the safetensors files that hold them. Assumes a little-endian machine.
#pragma once

#include <onnxruntime_cxx_api.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <vector>

using Tensor = std::shared_ptr<Ort::Value>;
using Tensors = std::map<std::string, Tensor>;
using Shape = std::vector<int64_t>;

struct Type {
  const char* name;
  ONNXTensorElementDataType code;
  size_t bytes;
};

inline constexpr Type kTypes[] = {
    {"F32", ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, 4}, {"F64", ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE, 8},
    {"I64", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, 8}, {"I32", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32, 4},
    {"U8", ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8, 1},  {"BOOL", ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL, 1},
};

inline const Type& type_named(const std::string& name) {
  for (const Type& type : kTypes)
    if (name == type.name) return type;
  throw std::runtime_error("This example has no tensors of type " + name + ".");
}

inline const Type& type_of(const Tensor& tensor) {
  for (const Type& type : kTypes)
    if (tensor->GetTensorTypeAndShapeInfo().GetElementType() == type.code) return type;
  throw std::runtime_error("This example cannot store a tensor of this type.");
}

inline Shape shape_of(const Tensor& tensor) { return tensor->GetTensorTypeAndShapeInfo().GetShape(); }

inline size_t bytes_of(const Tensor& tensor) {
  return tensor->GetTensorTypeAndShapeInfo().GetElementCount() * type_of(tensor).bytes;
}

inline char* data_of(const Tensor& tensor) { return tensor->GetTensorMutableData<char>(); }

inline Tensor zeros(const Type& type, const Shape& shape) {
  Ort::AllocatorWithDefaultOptions allocator;
  auto tensor = std::make_shared<Ort::Value>(
      Ort::Value::CreateTensor(allocator, shape.data(), shape.size(), type.code));
  if (bytes_of(tensor)) std::memset(data_of(tensor), 0, bytes_of(tensor));
  return tensor;
}

template <typename Number>
Tensor scalar(const char* type, Number number) {
  Tensor tensor = zeros(type_named(type), {});
  *tensor->GetTensorMutableData<Number>() = number;
  return tensor;
}

// One entry along the first axis.
inline Tensor entry(const Tensor& stacked, size_t index) {
  Shape shape = shape_of(stacked);
  Tensor tensor = zeros(type_of(stacked), Shape(shape.begin() + 1, shape.end()));
  if (size_t bytes = bytes_of(tensor)) std::memcpy(data_of(tensor), data_of(stacked) + index * bytes, bytes);
  return tensor;
}

inline std::ifstream open_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("Cannot read " + path.string() + ".");
  return file;
}

inline Tensors read_tensors(const std::filesystem::path& path) {
  std::ifstream file = open_file(path);
  const std::runtime_error damaged(path.string() + " is not a whole safetensors file.");
  uint64_t length = 0;
  if (!file.read(reinterpret_cast<char*>(&length), 8) || length > std::filesystem::file_size(path)) throw damaged;
  std::string text(length, ' ');
  file.read(text.data(), length);
  nlohmann::json header = nlohmann::json::parse(text);
  header.erase("__metadata__");
  Tensors tensors;
  for (const auto& [name, about] : header.items()) {
    Tensor tensor = tensors[name] = zeros(type_named(about.at("dtype")), about.at("shape"));
    file.seekg(8 + length + about.at("data_offsets").at(0).get<uint64_t>());
    if (!file.read(data_of(tensor), bytes_of(tensor))) throw damaged;
  }
  return tensors;
}

// The old file stays until the new one is whole.
inline void write_tensors(const std::filesystem::path& path, const Tensors& tensors) {
  nlohmann::json header = nlohmann::json::object();
  size_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    header[name] = {{"dtype", type_of(tensor).name},
                    {"shape", shape_of(tensor)},
                    {"data_offsets", {offset, offset + bytes_of(tensor)}}};
    offset += bytes_of(tensor);
  }
  std::string text = header.dump();
  text.append(-text.size() % 8, ' ');
  const uint64_t length = text.size();
  const std::filesystem::path partial = path.string() + ".partial";
  std::ofstream file(partial, std::ios::binary);
  file.write(reinterpret_cast<const char*>(&length), 8) << text;
  for (const auto& [name, tensor] : tensors) file.write(data_of(tensor), bytes_of(tensor));
  file.close();
  if (!file) throw std::runtime_error("Cannot write " + partial.string() + ".");
  std::filesystem::rename(partial, path);
}
