target_sources(hvd_launcher PRIVATE
  agent_link.cc dry_run.cc fleet.cc input_reader.cc job.cc job_signals.cc launch_plan.cc
  mpi_exchange.cc shell_output.cc signal_merger.cc supervision.cc watchdog.cc)
