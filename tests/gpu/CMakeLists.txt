add_subdirectory(double)

file(GLOB sources CONFIGURE_DEPENDS *_test.cc)
add_executable(gpu_tests ${sources})
target_link_libraries(gpu_tests PRIVATE hvd_runtime hvd_test_support simulated_gpu ${CMAKE_DL_LIBS})
target_include_directories(gpu_tests PRIVATE .)
target_compile_definitions(gpu_tests PRIVATE SIMULATED_GPU_PATH="$<TARGET_FILE:simulated_gpu>")
add_test(NAME gpu COMMAND gpu_tests)
set_tests_properties(gpu PROPERTIES TIMEOUT 900)
