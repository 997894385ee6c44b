add_library(hvd_gloo INTERFACE)
target_link_libraries(hvd_gloo INTERFACE gloo)
find_file(GLOO_MEMORY_HEADER gloo/common/memory.h)
if(NOT GLOO_MEMORY_HEADER)
  target_include_directories(hvd_gloo INTERFACE gloo/missing_headers)
endif()

hvd_add_layer(backends
  adasum.cc averages.cc choose.cc group.cc partition.cc spans.cc
  composed/composed_backend.cc composed/composed_rounds.cc composed/side_thread.cc
  composed/topology.cc
  gloo/adopted_pair.cc gloo/conveyor.cc gloo/gloo_backend.cc gloo/gloo_device.cc
  gloo/gloo_rounds.cc gloo/hypercube.cc gloo/mesh.cc gloo/pairwise.cc gloo/prompt_thread.cc
  gloo/route.cc gloo/switchboard.cc
  reduce/complex.cc reduce/integers.cc reduce/neutral.cc reduce/reduce.cc
  shm/attach.cc shm/bell.cc shm/handover.cc shm/lockstep.cc shm/moves.cc shm/segment.cc
  shm/shm_backend.cc shm/shm_rounds.cc)
target_link_libraries(hvd_backends PUBLIC hvd_rendezvous PRIVATE hvd_gloo hwy::hwy)
add_subdirectory(gpu)

# A fused multiply-add rounds once where other processors round twice, and ranks must agree.
# Highway's unaligned loads are typed, so the kernels must not rely on types or on alignment.
set_source_files_properties(adasum.cc reduce/complex.cc reduce/integers.cc reduce/reduce.cc PROPERTIES
  COMPILE_OPTIONS "-ffp-contract=off;-fno-strict-aliasing;-fno-sanitize=alignment")
