target_sources(hvd_launcher PRIVATE
  capture.cc check_build.cc command_line.cc config_file.cc flags.cc help.cc installation.cc
  option_table.cc setting.cc spelling.cc yaml_entries.cc)
# The variable names the target, whose name changed in 0.8.
target_link_libraries(hvd_launcher PRIVATE CLI11::CLI11 ${YAML_CPP_LIBRARIES})
add_subdirectory(documents)
