hvd_add_tests(launcher
  command_line_test.cc line_merger_test.cc plan_test.cc protocol_test.cc supervisor_test.cc
  system_test.cc)
