target_sources(hvd_launcher PRIVATE
  agent.cc agent_main.cc input_feed.cc output_relay.cc protocol.cc)
