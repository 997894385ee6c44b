add_library(hvd_test_support STATIC local_job.cc main.cc)
hvd_export_folder(hvd_test_support ${CMAKE_CURRENT_SOURCE_DIR} support)
target_link_libraries(hvd_test_support PUBLIC Catch2::Catch2 hvd_rendezvous)
# Optimising Catch2's macros takes far longer than the tests gain by it.
target_compile_options(hvd_test_support PUBLIC -O1)
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS -O0)
