add_library(hvd_python MODULE
  extension/arguments.cc extension/checksum.cc extension/collectives.cc extension/errors.cc
  extension/gpu.cc extension/gradient_pool.cc extension/life_cycle.cc extension/module.cc
  extension/operations.cc extension/plain_tensors.cc extension/result.cc extension/stacks.cc
  extension/torch_allocator.cc extension/one_bit/functions.cc extension/one_bit/kernels.cc)
target_include_directories(hvd_python PRIVATE extension)
target_link_libraries(hvd_python PRIVATE hvd dlpack::dlpack hwy::hwy Python::Module)
# A fused multiply-add rounds once where other processors round twice, and ranks must agree.
set_source_files_properties(extension/one_bit/kernels.cc PROPERTIES
  COMPILE_OPTIONS "-ffp-contract=off;-fno-strict-aliasing")
# The limited API of Python 3.8, so that one file serves every later version.
target_compile_definitions(hvd_python PRIVATE Py_LIMITED_API=0x03080000 PY_SSIZE_T_CLEAN)
set_target_properties(hvd_python PROPERTIES
  PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so INSTALL_RPATH $ORIGIN)

install(TARGETS hvd_python LIBRARY DESTINATION horovod)
