target_sources(hvd_launcher PRIVATE
  hand_over.cc installed_mpi.cc invocation.cc jsrun.cc mpirun.cc)
