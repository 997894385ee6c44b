find_package(CLI11 2.1 REQUIRED)

hvd_add_layer(launcher
  agent/agent.cc agent/agent_main.cc agent/input_feed.cc agent/output_relay.cc agent/protocol.cc
  cli/check_build.cc cli/command_line.cc cli/help.cc cli/option_table.cc cli/spelling.cc
  job/agent_link.cc job/input_reader.cc job/job.cc job/locality.cc job/supervisor.cc
  output/console.cc output/line_merger.cc output/writer.cc
  plan/hosts.cc plan/layout.cc plan/program.cc
  system/descendants.cc system/descriptors.cc system/event_loop.cc system/exit_status.cc
  system/signals.cc system/spawn.cc)
target_link_libraries(hvd_launcher PUBLIC hvd_rendezvous PRIVATE CLI11::CLI11)

add_executable(horovodrun main.cc)
target_link_libraries(horovodrun PRIVATE hvd_launcher)

if(SKBUILD)
  install(TARGETS horovodrun RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
  install(TARGETS horovodrun RUNTIME DESTINATION bin)
endif()
