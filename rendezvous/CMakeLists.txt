hvd_add_layer(rendezvous
  asio_library.cc channel.cc dial.cc endpoint.cc frame.cc gate.cc generation.cc handshake.cc
  lobby.cc messages.cc roster.cc rosters.cc secret.cc server.cc session.cc store.cc
  health/activity.cc health/link_health.cc health/silences.cc health/stall_inspector.cc
  health/vigil.cc health/vitals.cc health/wait_table.cc
  network/address_choice.cc network/address_ranking.cc network/interfaces.cc network/link_probe.cc
  network/parallel_dial.cc)
target_include_directories(hvd_rendezvous SYSTEM PUBLIC ${ASIO_INCLUDE_DIR})
target_compile_definitions(hvd_rendezvous PUBLIC ASIO_SEPARATE_COMPILATION ASIO_NO_DEPRECATED)
if(HVD_SANITIZE MATCHES thread AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # GCC warns at each of Asio's fences. The sanitizer needs none of them: it sees Asio's mutexes.
  target_compile_options(hvd_rendezvous PUBLIC -Wno-tsan)
endif()
target_link_libraries(hvd_rendezvous PUBLIC hvd_common PRIVATE OpenSSL::Crypto)
