cmake_minimum_required(VERSION 3.18)
project(train_stages CXX)

set(CMAKE_CXX_STANDARD 17)
find_package(nlohmann_json 3 REQUIRED)
# Not every package of the runtime has a CMake configuration.
find_path(ORT_HEADERS onnxruntime_cxx_api.h REQUIRED PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ORT_LIBRARY onnxruntime REQUIRED)

add_executable(train train.cpp)
target_include_directories(train SYSTEM PRIVATE ${ORT_HEADERS})
target_link_libraries(train PRIVATE ${ORT_LIBRARY} nlohmann_json::nlohmann_json)
