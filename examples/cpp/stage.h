// One stage folder, trained on the stock runtime. Its manifest says what each tensor is for.
#pragma once

#include <initializer_list>
#include <random>

#include "tensors.h"

// One of a folder's ONNX files.
class Graph {
 public:
  Graph(Ort::Env& env, const std::filesystem::path& folder, const nlohmann::json& about)
      : about_(about), session_(env, (folder / about.at("file").get<std::string>()).c_str(), options()) {}

  // The manifest's entries for the "inputs" or "outputs" that have a role.
  std::vector<nlohmann::json> with_role(const char* side, const char* role) const {
    std::vector<nlohmann::json> found;
    for (const auto& tensor : about_.at(side))
      if (tensor.at("role") == role) found.push_back(tensor);
    return found;
  }

  Tensors pick(const Tensors& results, const char* role) const {
    Tensors picked;
    for (const auto& tensor : with_role("outputs", role)) picked[tensor["name"]] = results.at(tensor["name"]);
    return picked;
  }

  // Each input comes from the first source that has its name. A setting may keep its default.
  Tensors run(std::initializer_list<const Tensors*> sources) {
    Ort::IoBinding binding(session_);
    for (const auto& input : about_.at("inputs")) {
      const std::string name = input.at("name");
      Tensor found;
      for (const Tensors* source : sources)
        if (!found && source->count(name)) found = source->at(name);
      if (found) {
        binding.BindInput(name.c_str(), *found);
      } else if (input.at("role") != "setting") {
        throw std::runtime_error(about_.at("file").get<std::string>() + " needs a tensor named " + name + ".");
      }
    }
    const auto host = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
    for (const auto& output : about_.at("outputs")) binding.BindOutput(output.at("name").get<std::string>().c_str(), host);
    session_.Run(Ort::RunOptions(), binding);
    const std::vector<std::string> names = binding.GetOutputNames();
    std::vector<Ort::Value> values = binding.GetOutputValues();
    Tensors results;
    for (size_t i = 0; i < names.size(); ++i) results[names[i]] = std::make_shared<Ort::Value>(std::move(values[i]));
    return results;
  }

 private:
  static Ort::SessionOptions options() {
    Ort::SessionOptions options;
    // The optimizer would undo recomputation, and keep every dequantized weight at full size.
    options.SetGraphOptimizationLevel(ORT_DISABLE_ALL);
    options.AddConfigEntry("session.intra_op.allow_spinning", "0");
    return options;
  }

  nlohmann::json about_;
  Ort::Session session_;
};

class Stage {
 public:
  Stage(Ort::Env& env, const std::filesystem::path& folder) {
    std::ifstream file = open_file(folder / "manifest.json");
    const nlohmann::json manifest = nlohmann::json::parse(file);
    if (manifest.at("format_version") != 1) throw std::runtime_error("This example reads manifests of version 1.");
    for (const auto& [name, about] : manifest.at("graphs").items()) graphs_.try_emplace(name, env, folder, about);
    file_ = folder / manifest.at("parameters").get<std::string>();
    parameters_ = read_tensors(file_);
    if (!graphs_.count("optimizer")) return;
    for (const auto& state : graphs_.at("optimizer").with_role("inputs", "state")) {
      const Tensor& parameter = parameters_.at(state["of"]);
      state_[state["name"]] = zeros(type_of(parameter), shape_of(parameter));
    }
  }

  bool is_last() const { return graphs_.count("loss"); }

  // Returns what backward needs. Several batches may be in flight, each with its own.
  Tensors forward(const Tensors& batch, const Tensors& received) {
    Graph& graph = graphs_.at("forward");
    Tensors seeds;
    for (const auto& input : graph.with_role("inputs", "seeds")) {
      Tensor tensor = seeds[input["name"]] = zeros(type_named("I32"), input["shape"]);
      for (size_t i = 0; i < bytes_of(tensor); ++i) data_of(tensor)[i] = static_cast<char>(random_());
    }
    Tensors results = graph.run({&received, &parameters_, &seeds, &batch});
    for (const auto& next : graph.with_role("outputs", "next")) parameters_[next["of"]] = results.at(next["name"]);
    return results;
  }

  // What goes to the next stage.
  Tensors sent(const Tensors& saved) const { return graphs_.at("forward").pick(saved, "sent"); }

  // For the last stage: the loss, and the gradients to start backward from.
  std::pair<float, Tensors> loss(const Tensors& saved, const Tensors& batch) {
    Graph& graph = graphs_.at("loss");
    const Tensors results = graph.run({&saved, &batch});
    return {*graph.pick(results, "loss").begin()->second->GetTensorData<float>(), graph.pick(results, "output_gradient")};
  }

  // Adds to the parameters' gradients, and returns what goes to the stage before.
  Tensors backward(const Tensors& saved, const Tensors& gradients) {
    if (!graphs_.count("backward")) return {};
    Graph& graph = graphs_.at("backward");
    const Tensors results = graph.run({&saved, &gradients, &parameters_});
    for (const auto& [name, gradient] : graph.pick(results, "gradient")) {
      const auto [sum, is_first] = gradients_.try_emplace(name, gradient);
      if (!is_first) add(sum->second, gradient);
    }
    return graph.pick(results, "input_gradient");
  }

  // Updates the parameters from the mean of that many batches' gradients, and clears those.
  void step(float learning_rate, int batches) {
    if (!graphs_.count("optimizer")) return;
    Graph& graph = graphs_.at("optimizer");
    const Tensors numbers = {
        {graph.with_role("inputs", "learning_rate").at(0)["name"], scalar("F32", learning_rate)},
        {graph.with_role("inputs", "step").at(0)["name"], scalar("I64", ++steps_)},
        {"gradient_scale", scalar("F64", 1.0 / batches)},
    };
    const Tensors results = graph.run({&parameters_, &gradients_, &state_, &numbers});
    for (const auto& next : graph.with_role("outputs", "next"))
      (state_.count(next["of"]) ? state_ : parameters_)[next["of"]] = results.at(next["name"]);
    gradients_.clear();
  }

  // `onnxtrain join` reads this file.
  void save() const { write_tensors(file_, parameters_); }

 private:
  static void add(const Tensor& sum, const Tensor& share) {
    if (&type_of(sum) != &type_named("F32")) throw std::runtime_error("This example adds only float gradients.");
    for (size_t i = 0; i < bytes_of(sum) / sizeof(float); ++i)
      sum->GetTensorMutableData<float>()[i] += share->GetTensorData<float>()[i];
  }

  std::map<std::string, Graph> graphs_;
  std::filesystem::path file_;
  Tensors parameters_, gradients_, state_;
  int64_t steps_ = 0;
  std::mt19937 random_;
};
