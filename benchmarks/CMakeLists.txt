add_executable(one_allreduce one_allreduce.c)
target_link_libraries(one_allreduce PRIVATE hvd)

# The timers are no use under sanitizers.
if(HVD_SANITIZE)
  return()
endif()

add_library(timer OBJECT native/time_collectives.cc)

# One timer for each library: time_<name>.
function(add_timer name source)
  add_executable(time_${name} EXCLUDE_FROM_ALL native/${source})
  target_link_libraries(time_${name} PRIVATE timer ${ARGN})
endfunction()

add_timer(roundel with_roundel.cc hvd)
add_timer(gloo with_gloo.cc gloo)
add_timer(tcp with_tcp.cc Threads::Threads)

# A timer for a peer that scripts/benchmark has installed in `folder`, with these libraries.
function(add_peer_timer name source folder)
  list(TRANSFORM ARGN PREPEND "${folder}/lib/" OUTPUT_VARIABLE libraries)
  if(folder AND EXISTS "${folder}/include/mpi.h")
    add_timer(${name} ${source} ${libraries})
    target_include_directories(time_${name} SYSTEM PRIVATE "${folder}/include")
    target_compile_definitions(time_${name} PRIVATE MPICH_SKIP_MPICXX)
    target_link_options(time_${name} PRIVATE LINKER:--allow-shlib-undefined)
  endif()
endfunction()

set(HVD_OPEN_MPI_5 "" CACHE PATH "Where Open MPI 5 is installed, for the benchmark")
set(HVD_MPICH_5 "" CACHE PATH "Where MPICH 5 is installed, for the benchmark")
set(HVD_ONECCL "" CACHE PATH "Where oneCCL and Intel MPI are installed, for the benchmark")
add_peer_timer(ompi with_mpi.cc "${HVD_OPEN_MPI_5}" libmpi.so)
add_peer_timer(mpich with_mpi.cc "${HVD_MPICH_5}" libmpi.so)
add_peer_timer(oneccl with_oneccl.cc "${HVD_ONECCL}" libccl.so.1 libmpi.so)

# clang-tidy needs a compile command for these sources also where no peer is installed.
pkg_check_modules(mpich QUIET IMPORTED_TARGET mpich)
if(mpich_FOUND)
  add_library(timers_for_lint OBJECT EXCLUDE_FROM_ALL native/with_mpi.cc native/with_oneccl.cc)
  target_link_libraries(timers_for_lint PRIVATE PkgConfig::mpich)
  target_compile_definitions(timers_for_lint PRIVATE MPICH_SKIP_MPICXX)
endif()

add_executable(count_steps EXCLUDE_FROM_ALL native/count_steps.cc)
target_link_libraries(count_steps PRIVATE hvd_runtime_api)

add_executable(time_floor EXCLUDE_FROM_ALL native/time_floor.cc)
target_compile_options(time_floor PRIVATE -O3 -march=native)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  target_compile_options(time_floor PRIVATE -mprefer-vector-width=512)
endif()
