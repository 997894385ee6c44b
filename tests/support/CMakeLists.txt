add_library(hvd_test_support STATIC main.cc)
hvd_export_folder(hvd_test_support support)
target_link_libraries(hvd_test_support PUBLIC Catch2::Catch2 hvd_rendezvous)
# Optimising Catch2's macros takes far longer than the tests gain by it.
target_compile_options(hvd_test_support PUBLIC -O1)
