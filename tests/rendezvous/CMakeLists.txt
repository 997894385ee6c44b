hvd_add_tests(rendezvous
  channel_test.cc network_test.cc rosters_test.cc health_test.cc
  protocol_test.cc roster_test.cc server_test.cc session_test.cc stranger_test.cc)
