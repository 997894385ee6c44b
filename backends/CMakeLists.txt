hvd_add_layer(backends/reduce USES hvd_common PRIVATE hwy::hwy)
hvd_add_layer(backends/interface USES hvd_backends_reduce hvd_rendezvous)
hvd_add_layer(backends/algorithms USES hvd_backends_interface)
hvd_add_layer(backends/shm USES hvd_backends_interface)
hvd_add_layer(backends/tcp USES hvd_backends_interface PRIVATE gloo)
hvd_add_layer(backends/composed USES hvd_backends_shm hvd_backends_tcp)
hvd_add_layer(backends/point_to_point USES hvd_backends_shm hvd_backends_tcp)
add_subdirectory(gpu)
hvd_add_layer(backends USES hvd_backends_algorithms hvd_backends_composed hvd_backends_gpu
  hvd_backends_point_to_point)

# A fused multiply-add rounds once where other processors round twice, and ranks must agree.
# Highway's unaligned loads are typed, so the kernels must not rely on types or on alignment.
set_source_files_properties(
  algorithms/adasum.cc reduce/complex.cc reduce/integers.cc reduce/reduce.cc PROPERTIES
  COMPILE_OPTIONS "-ffp-contract=off;-fno-strict-aliasing;-fno-sanitize=alignment")
