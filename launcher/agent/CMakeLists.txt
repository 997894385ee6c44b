target_sources(hvd_launcher PRIVATE
  agent.cc agent_main.cc binding.cc contact.cc input_feed.cc inspection.cc lifeline.cc oom_watch.cc output_relay.cc
  protocol.cc spare_port.cc)
target_link_libraries(hvd_launcher PRIVATE PkgConfig::HWLOC)
