target_sources(hvd_launcher PRIVATE
  agent_link.cc dry_run.cc input_reader.cc job.cc launch_plan.cc shell_output.cc signal_merger.cc
  supervisor.cc)
