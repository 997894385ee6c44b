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
add_timer(gloo with_gloo.cc hvd_gloo)

foreach(mpi mpich ompi)
  pkg_check_modules(${mpi} QUIET IMPORTED_TARGET ${mpi})
  if(${mpi}_FOUND)
    add_timer(${mpi} with_mpi.cc PkgConfig::${mpi})
    target_compile_definitions(time_${mpi} PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
  endif()
endforeach()
