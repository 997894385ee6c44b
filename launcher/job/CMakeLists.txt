target_sources(hvd_launcher PRIVATE
  agent_link.cc input_reader.cc job.cc locality.cc supervisor.cc)
