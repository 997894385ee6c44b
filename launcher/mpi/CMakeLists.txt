target_sources(hvd_launcher PRIVATE
  hand_over.cc invocation.cc jsrun.cc mpirun.cc)
