cmake_minimum_required(VERSION 3.22)
project(roundel VERSION 0.1.0 LANGUAGES C CXX)

option(HVD_BUILD_TESTS "Build the C++ tests" OFF)
option(HVD_FUZZ "Build only the fuzzers, with libFuzzer; scripts/fuzz sets the rest" OFF)
set(HVD_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined or thread")

include(cmake/Toolchain.cmake)
include(cmake/Layers.cmake)

add_subdirectory(common)
if(HVD_FUZZ)
  add_subdirectory(tests/fuzz)
  return()
endif()
add_subdirectory(rendezvous)
add_subdirectory(backends)
add_subdirectory(runtime)
add_subdirectory(launcher)

if(SKBUILD)
  add_subdirectory(bindings/python)
endif()

if(HVD_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(benchmarks)
endif()
