find_package(CLI11 2.1 REQUIRED)

target_sources(hvd_launcher PRIVATE
  check_build.cc command_line.cc help.cc option_table.cc spelling.cc)
target_link_libraries(hvd_launcher PRIVATE CLI11::CLI11)
