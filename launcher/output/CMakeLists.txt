target_sources(hvd_launcher PRIVATE
  console.cc last_lines.cc table.cc line_merger.cc rank_files.cc writer.cc)
