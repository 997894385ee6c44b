file(GLOB sources CONFIGURE_DEPENDS *_test.cc)
hvd_add_tests(launcher ${sources})
