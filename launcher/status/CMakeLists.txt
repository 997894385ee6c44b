target_sources(hvd_launcher PRIVATE
  job_status.cc status_client.cc status_json.cc status_service.cc status_socket.cc status_table.cc)
target_link_libraries(hvd_launcher PRIVATE nlohmann_json::nlohmann_json)
