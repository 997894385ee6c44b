hvd_add_tests(runtime hvd_runtime_api threaded_job.cc simulator/script.cc simulator/simulation.cc)

add_executable(c_interface_test api/c_interface_test.c)
target_link_libraries(c_interface_test PRIVATE hvd)
target_compile_options(c_interface_test PRIVATE -pedantic-errors)
set_target_properties(c_interface_test PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)

add_test(NAME c_interface_alone COMMAND c_interface_test)
add_test(NAME c_interface_shm COMMAND horovodrun -np 3 $<TARGET_FILE:c_interface_test>)
add_test(NAME c_interface_tcp
         COMMAND horovodrun -np 3 HOROVOD_SHM=0 $<TARGET_FILE:c_interface_test>)
set_tests_properties(c_interface_alone c_interface_shm c_interface_tcp PROPERTIES TIMEOUT 120)

add_executable(cpp_interface_test api/cpp_interface_test.cc)
target_link_libraries(cpp_interface_test PRIVATE hvd hvd_test_support)
add_test(NAME cpp_interface COMMAND horovodrun -np 3 $<TARGET_FILE:cpp_interface_test>)
set_tests_properties(cpp_interface PROPERTIES TIMEOUT 120)

# The caller runs the allocator on shared memory, and the engine's thread does on TCP.
add_executable(exit_in_allocator_test api/exit_in_allocator_test.c)
target_link_libraries(exit_in_allocator_test PRIVATE hvd)
foreach(shm 1 0)
  add_test(NAME exit_in_allocator_shm_${shm}
           COMMAND horovodrun -np 1 HOROVOD_SHM=${shm} $<TARGET_FILE:exit_in_allocator_test>)
  set_tests_properties(exit_in_allocator_shm_${shm} PROPERTIES TIMEOUT 120)
endforeach()
