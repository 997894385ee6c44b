# find_package(hvd) gives hvd::hvd for hvd.h, and hvd::cpp for hvd.hpp, which needs C++20.
include("${CMAKE_CURRENT_LIST_DIR}/hvd-targets.cmake")

if(NOT TARGET hvd::cpp)
  add_library(hvd::cpp INTERFACE IMPORTED)
  target_link_libraries(hvd::cpp INTERFACE hvd::hvd)
  target_compile_features(hvd::cpp INTERFACE cxx_std_20)
endif()
