add_library(simulated_gpu SHARED
  bootstrap.cc collectives.cc communicator.cc control.cc driver.cc launch.cc memory.cc nccl.cc
  reduce.cc streams.cc world.cc
  runtime.cc runtime_devices.cc runtime_kernels.cc runtime_memory.cc runtime_streams.cc)
# It shares only headers with the product.
target_include_directories(simulated_gpu PRIVATE
  $<TARGET_PROPERTY:hvd_backends,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_options(simulated_gpu PRIVATE -O1 -ffp-contract=off -fno-strict-aliasing)
# Its threads outlive a dlclose.
target_link_options(simulated_gpu PRIVATE LINKER:-z,nodelete)
set_target_properties(simulated_gpu PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# It is not linked to the double, so that building the double can build it too.
add_library(simulated_nccl_for_pytorch MODULE nccl_for_pytorch.cc)
target_include_directories(simulated_nccl_for_pytorch PRIVATE
  $<TARGET_PROPERTY:hvd_backends,INTERFACE_INCLUDE_DIRECTORIES>)
set_target_properties(simulated_nccl_for_pytorch PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_dependencies(simulated_gpu simulated_nccl_for_pytorch)

# With this folder on LD_LIBRARY_PATH, whoever opens NVIDIA's driver or NVML by name gets the double.
set(aliases ${PROJECT_BINARY_DIR}/bin/simulated_driver)
add_custom_command(TARGET simulated_gpu POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E make_directory ${aliases}
  COMMAND ${CMAKE_COMMAND} -E create_symlink ../libsimulated_gpu.so ${aliases}/libcuda.so.1
  COMMAND ${CMAKE_COMMAND} -E create_symlink ../libsimulated_gpu.so ${aliases}/libnvidia-ml.so.1)
