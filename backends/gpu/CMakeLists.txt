# Old PTX loads on every driver that we support, which no recent nvcc can promise. A toolkit that
# clang found would raise the version, so it is pointed at a folder that holds none.
find_program(HVD_PTX_COMPILER NAMES clang++-19 clang++ DOC "The clang that compiles the GPU kernels")
set(ptx "")
if(HVD_PTX_COMPILER)
  set(ptx ${PROJECT_BINARY_DIR}/backends/kernels.ptx)
  add_custom_command(OUTPUT ${ptx}
    COMMAND ${HVD_PTX_COMPILER} -x cuda -std=c++20 --cuda-device-only -nocudainc -nocudalib
            --cuda-path=${CMAKE_CURRENT_SOURCE_DIR} --cuda-gpu-arch=sm_50 -O2 -fno-unroll-loops
            -ffp-contract=off -I${PROJECT_SOURCE_DIR} -S -o ${ptx}
            ${CMAKE_CURRENT_SOURCE_DIR}/kernels/kernels.cu
    DEPENDS kernels/kernels.cu kernels/adasum.h kernels/elements.h kernels/pack.h
            ../reduce/integer_average.h)
else()
  message(WARNING "There is no clang++, so GPU tensors will be fused by copies, and scaled on the host")
endif()

set(embedded ${CMAKE_CURRENT_BINARY_DIR}/ptx.cc)
add_custom_command(OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DPTX=${ptx} -DOUTPUT=${embedded}
          -P ${CMAKE_CURRENT_SOURCE_DIR}/kernels/embed.cmake
  DEPENDS ${ptx} kernels/embed.cmake)
add_library(hvd_kernels STATIC ${embedded})
target_include_directories(hvd_kernels PRIVATE ${PROJECT_SOURCE_DIR})

hvd_add_layer(backends/gpu USES hvd_backends_algorithms PRIVATE hvd_kernels ${CMAKE_DL_LIBS})
