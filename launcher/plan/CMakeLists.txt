target_sources(hvd_launcher PRIVATE
  hosts.cc layout.cc program.cc)
