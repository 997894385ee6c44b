target_sources(hvd_launcher PRIVATE
  console.cc line_merger.cc writer.cc)
