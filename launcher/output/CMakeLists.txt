target_sources(hvd_launcher PRIVATE
  console.cc line_merger.cc rank_files.cc writer.cc)
