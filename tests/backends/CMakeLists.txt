find_package(hwy REQUIRED)

hvd_add_tests(backends
  guarded_buffer.cc reference.cc subjects.cc team.cc
  choose_test.cc conformance_test.cc failure_test.cc geometry_test.cc reduce_test.cc rounds_test.cc
  stranger_test.cc)
target_link_libraries(backends_tests PRIVATE hvd_gloo hwy::hwy)
