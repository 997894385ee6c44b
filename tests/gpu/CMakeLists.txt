add_subdirectory(double)

file(GLOB sources CONFIGURE_DEPENDS *_test.cc)
add_executable(gpu_tests ${sources} gpu_job.cc ../backends/reference.cc)
target_link_libraries(gpu_tests PRIVATE hvd_runtime_api hvd_test_support simulated_gpu ${CMAKE_DL_LIBS})
target_include_directories(gpu_tests PRIVATE .)
target_compile_definitions(gpu_tests PRIVATE SIMULATED_GPU_PATH="$<TARGET_FILE:simulated_gpu>")
add_test(NAME gpu COMMAND gpu_tests)
set_tests_properties(gpu PROPERTIES TIMEOUT 900)

# A rank of a job that tests/bindings starts.
add_executable(gather_in_c gather_in_c.c)
target_link_libraries(gather_in_c PRIVATE hvd simulated_gpu)

# Only this test helper is compiled with TensorFlow's headers. It is not linked to it, so that
# TensorFlow's tests can load it into any version.
file(GLOB tensorflow ${PROJECT_SOURCE_DIR}/.venv/lib/python3*/site-packages/tensorflow)
if(tensorflow)
  add_library(tensorflow_device MODULE EXCLUDE_FROM_ALL tensorflow_device.cc)
  target_include_directories(tensorflow_device SYSTEM PRIVATE ${tensorflow}/include)
  target_link_libraries(tensorflow_device PRIVATE simulated_gpu ${CMAKE_DL_LIBS})
  set_target_properties(tensorflow_device PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endif()

# NVIDIA has built the wheels that scripts/setup unpacks only for this processor.
if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  set_source_files_properties(real_libraries_test.cc PROPERTIES HEADER_FILE_ONLY ON)
  return()
endif()

set(HVD_NVIDIA_FOLDER ${PROJECT_SOURCE_DIR}/.venv/nvidia-reference/nvidia CACHE PATH
    "NVIDIA's unpacked wheels of the CUDA runtime, nvcc and NCCL, which only tests use")
find_file(HVD_CUDA_STUB libcuda.so PATHS /usr/local/cuda/lib64/stubs NO_DEFAULT_PATH
          DOC "A toolkit's link stub of the driver to test against, since no wheel has one")
set(paths NVIDIA_FOLDER="${HVD_NVIDIA_FOLDER}"
          KERNELS_PTX_PATH="${PROJECT_BINARY_DIR}/backends/kernels.ptx")
if(HVD_CUDA_STUB)
  list(APPEND paths CUDA_STUB_PATH="${HVD_CUDA_STUB}")
endif()
set_source_files_properties(real_libraries_test.cc PROPERTIES COMPILE_DEFINITIONS "${paths}")

function(hvd_check_headers target cuda_header nccl_folder)
  add_library(${target} OBJECT real_headers.cc)
  target_compile_definitions(${target} PRIVATE CUDA_HEADER="${cuda_header}")
  target_include_directories(${target} PRIVATE
    $<TARGET_PROPERTY:hvd_backends_gpu,INTERFACE_INCLUDE_DIRECTORIES>)
  target_include_directories(${target} SYSTEM PRIVATE ${nccl_folder}/include ${ARGN}
    ${HVD_NVIDIA_FOLDER}/cuda_runtime/include ${HVD_NVIDIA_FOLDER}/cuda_nvcc/include)
endfunction()

hvd_check_headers(gpu_old_headers cuda.h ${HVD_NVIDIA_FOLDER}/nccl)
# PyTorch's build for CUDA brings recent ones.
file(GLOB recent ${PROJECT_SOURCE_DIR}/.venv/lib/python3*/site-packages/nvidia)
if(EXISTS "${recent}/cu13/include/cuda.h" AND EXISTS "${recent}/nccl/include/nccl.h")
  hvd_check_headers(gpu_recent_headers cu13/include/cuda.h ${recent}/nccl ${recent})
endif()
