target_sources(hvd_launcher PRIVATE
  account.cc descendants.cc descriptors.cc event_loop.cc exit_status.cc own_library.cc signals.cc
  socket_owner.cc spawn.cc)
