cmake_minimum_required(VERSION 3.18)
project(generate CXX)

find_package(Torch REQUIRED)

add_executable(generate generate.cpp)
target_compile_features(generate PRIVATE cxx_std_20)
target_link_libraries(generate PRIVATE torch)
