// Trains the stages that `onnxtrain split` wrote, and prints each update's loss.
//
// The stages share this process, but exchange only `message`. To put them on separate peers,
// send that over your own transport.

#include <cstdio>
#include <deque>
#include <iostream>

#include "stage.h"

constexpr int kInFlight = 2;  // Batches that go forward before any comes back. They make one update.

struct Flight {
  Tensors batch;
  std::vector<Tensors> saved;  // By stage.
};

float update(std::deque<Stage>& stages, std::vector<Flight> flights, float learning_rate) {
  for (Flight& flight : flights) {
    Tensors message;
    for (Stage& stage : stages) {
      flight.saved.push_back(stage.forward(flight.batch, message));
      message = stage.sent(flight.saved.back());
    }
  }
  float total = 0;
  for (Flight& flight : flights) {
    auto [loss, message] = stages.back().loss(flight.saved.back(), flight.batch);
    total += loss;
    for (size_t index = stages.size(); index--;) message = stages[index].backward(flight.saved[index], message);
  }
  for (Stage& stage : stages) stage.step(learning_rate, flights.size());
  return total / flights.size();
}

void train(const std::filesystem::path& folder, const std::filesystem::path& data, float learning_rate) {
  Ort::Env env(ORT_LOGGING_LEVEL_ERROR, "train");
  std::deque<Stage> stages;
  while (stages.empty() || !stages.back().is_last())
    stages.emplace_back(env, folder / ("stage-" + std::to_string(stages.size())));

  // Each tensor of the file is an input of the model or the loss, with the batches along a first axis.
  const Tensors batches = read_tensors(data);
  const size_t count = batches.empty() ? 0 : shape_of(batches.begin()->second).at(0);
  for (const auto& [name, stacked] : batches)
    if (static_cast<size_t>(shape_of(stacked).at(0)) != count)
      throw std::runtime_error(name + " has another number of batches than the other tensors.");

  for (size_t first = 0; first < count; first += kInFlight) {
    std::vector<Flight> flights(std::min<size_t>(kInFlight, count - first));
    for (size_t index = 0; index < flights.size(); ++index)
      for (const auto& [name, stacked] : batches) flights[index].batch[name] = entry(stacked, first + index);
    std::printf("%.9g\n", update(stages, std::move(flights), learning_rate));
  }
  for (const Stage& stage : stages) stage.save();
}

int main(int count, char** arguments) {
  if (count != 4) {
    std::cerr << "Usage: train STAGES_FOLDER BATCHES.safetensors LEARNING_RATE\n";
    return 2;
  }
  try {
    train(arguments[1], arguments[2], std::stof(arguments[3]));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
