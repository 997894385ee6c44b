add_subdirectory(support)

# hvd_add_tests(<layer> <library> <helpers>...) builds bin/<layer>_tests from every *_test.cc in the
# current folder and below, and registers it with CTest.
function(hvd_add_tests layer library)
  file(GLOB_RECURSE tests CONFIGURE_DEPENDS *_test.cc)
  # It tests the installed interface, and so is a program of its own.
  list(FILTER tests EXCLUDE REGEX cpp_interface_test)
  add_executable(${layer}_tests ${tests} ${ARGN})
  target_include_directories(${layer}_tests PRIVATE .)
  target_link_libraries(${layer}_tests PRIVATE ${library} hvd_test_support)
  add_test(NAME ${layer} COMMAND ${layer}_tests)
  set_tests_properties(${layer} PROPERTIES TIMEOUT 900)
endfunction()

add_subdirectory(common)
add_subdirectory(net)
add_subdirectory(rendezvous)
add_subdirectory(backends)
add_subdirectory(runtime)
add_subdirectory(gpu)
add_subdirectory(launcher)
add_subdirectory(fuzz)
