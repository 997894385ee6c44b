hvd_add_tests(common cores_test.cc environment_test.cc log_test.cc thread_test.cc wire_test.cc)
