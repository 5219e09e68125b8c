cmake_minimum_required(VERSION 3.18)
project(generate CXX)

# find_package(Torch) would demand a CUDA toolkit of any wheel that has CUDA code, though none runs here.
set(LIBTORCH "" CACHE PATH "The folder of torch's Python package, or of a LibTorch of the same version")
find_library(TORCH torch PATHS "${LIBTORCH}/lib" NO_DEFAULT_PATH REQUIRED)
find_library(TORCH_CPU torch_cpu PATHS "${LIBTORCH}/lib" NO_DEFAULT_PATH REQUIRED)
find_library(C10 c10 PATHS "${LIBTORCH}/lib" NO_DEFAULT_PATH REQUIRED)

add_executable(generate generate.cpp)
target_compile_features(generate PRIVATE cxx_std_20)
target_include_directories(generate SYSTEM PRIVATE "${LIBTORCH}/include")
target_link_libraries(generate PRIVATE "${TORCH}" "${TORCH_CPU}" "${C10}")
# Only the package needs libtorch itself, and it does not know where that lies.
target_link_options(generate PRIVATE "$<$<PLATFORM_ID:Linux>:LINKER:--no-as-needed>")
