# Only the headers of PMIx: the library is opened at run time, where a host has it.
target_include_directories(hvd_launcher SYSTEM PRIVATE ${PMIX_INCLUDE_DIRS})

target_sources(hvd_launcher PRIVATE
  connection.cc mpi_service.cc mpi_variables.cc pmi1_server.cc pmix_job.cc pmix_library.cc
  pmix_main.cc pmix_process.cc)
target_link_libraries(hvd_launcher PRIVATE ${CMAKE_DL_LIBS})
