cmake_minimum_required(VERSION 3.18)
project(train_stages CXX)

set(CMAKE_CXX_STANDARD 17)
find_package(nlohmann_json 3 REQUIRED)
# Not every package of the runtime has a CMake configuration.
find_path(ORT_HEADERS onnxruntime_cxx_api.h REQUIRED PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ORT_LIBRARY onnxruntime REQUIRED)

add_executable(train train.cpp)
target_include_directories(train SYSTEM PRIVATE ${ORT_HEADERS})
# The runtime may need a newer C++ library than the compiler's, and then brings it along.
get_filename_component(ORT_FOLDER ${ORT_LIBRARY} DIRECTORY)
target_link_directories(train PRIVATE ${ORT_FOLDER})
target_link_libraries(train PRIVATE ${ORT_LIBRARY} nlohmann_json::nlohmann_json)
