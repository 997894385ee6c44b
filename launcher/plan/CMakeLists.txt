target_sources(hvd_launcher PRIVATE
  host_choice.cc host_ranges.cc hostfile.cc input_text.cc
  lsf_allocation.cc pbs_allocation.cc slots.cc slurm_allocation.cc)

target_sources(hvd_launcher PRIVATE
  hosts.cc layout.cc program.cc torchrun_variables.cc)
