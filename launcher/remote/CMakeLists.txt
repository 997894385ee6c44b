target_sources(hvd_launcher PRIVATE
  call_back.cc carrier.cc commands.cc known_hosts.cc locality.cc route.cc ssh_config.cc
  ssh_login.cc ssh_session.cc start_failure.cc)
target_link_libraries(hvd_launcher PRIVATE OpenSSL::Crypto PkgConfig::LIBSSH2)
