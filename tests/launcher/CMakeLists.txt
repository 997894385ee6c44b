file(GLOB sources CONFIGURE_DEPENDS *_test.cc)
hvd_add_tests(launcher ${sources} simulator/simulated_job.cc)
target_include_directories(launcher_tests PRIVATE .)
