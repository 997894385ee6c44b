hvd_add_tests(backends hvd_backends
  gpu_subject.cc guarded_buffer.cc reference.cc subjects.cc team.cc)
target_link_libraries(backends_tests PRIVATE hwy::hwy simulated_gpu)
set_source_files_properties(gpu_subject.cc PROPERTIES
  INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/tests
  COMPILE_DEFINITIONS SIMULATED_GPU_PATH="$<TARGET_FILE:simulated_gpu>")
