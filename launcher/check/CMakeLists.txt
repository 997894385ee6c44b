target_sources(hvd_launcher PRIVATE
  check_hosts.cc host_table.cc)
