add_executable(one_allreduce one_allreduce.c)
target_link_libraries(one_allreduce PRIVATE hvd)

# The timers are no use under sanitizers.
if(HVD_SANITIZE)
  return()
endif()

add_library(timer OBJECT native/time_collectives.cc)

# One timer for each library: time_<name>.
function(add_timer name source library)
  add_executable(time_${name} EXCLUDE_FROM_ALL native/${source})
  target_link_libraries(time_${name} PRIVATE timer ${library})
endfunction()

add_timer(roundel with_roundel.cc hvd)
add_timer(gloo with_gloo.cc gloo)
add_timer(tcp with_tcp.cc Threads::Threads)

foreach(mpi mpich ompi)
  pkg_check_modules(${mpi} QUIET IMPORTED_TARGET ${mpi})
  if(${mpi}_FOUND)
    add_timer(${mpi} with_mpi.cc PkgConfig::${mpi})
    target_compile_definitions(time_${mpi} PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
  endif()
endforeach()

set(HVD_OPEN_MPI_5 "" CACHE PATH "Where Open MPI 5 is installed, for the benchmark between hosts")
if(EXISTS "${HVD_OPEN_MPI_5}/lib/libmpi.so")
  add_timer(ompi5 with_mpi.cc "${HVD_OPEN_MPI_5}/lib/libmpi.so")
  target_include_directories(time_ompi5 SYSTEM PRIVATE "${HVD_OPEN_MPI_5}/include")
  target_link_options(time_ompi5 PRIVATE LINKER:--allow-shlib-undefined)
endif()
