target_sources(hvd_launcher PRIVATE
  blacklist.cc blame.cc crew.cc elastic_driver.cc muster.cc staffing.cc supervisor.cc)
