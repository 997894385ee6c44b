target_sources(hvd_launcher PRIVATE discovered_hosts.cc discovery.cc discovery_script.cc)
