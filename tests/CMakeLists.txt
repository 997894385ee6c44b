add_subdirectory(support)

# hvd_add_tests(<layer> <sources>...) builds bin/<layer>_tests, and registers it with CTest.
function(hvd_add_tests layer)
  add_executable(${layer}_tests ${ARGN})
  target_link_libraries(${layer}_tests PRIVATE hvd_${layer} hvd_test_support)
  add_test(NAME ${layer} COMMAND ${layer}_tests)
  set_tests_properties(${layer} PROPERTIES TIMEOUT 900)
endfunction()

add_subdirectory(common)
add_subdirectory(rendezvous)
add_subdirectory(backends)
add_subdirectory(runtime)
add_subdirectory(gpu)
add_subdirectory(launcher)
add_subdirectory(fuzz)
