hvd_add_tests(launcher hvd_launcher_cli simulator/simulated_job.cc)
