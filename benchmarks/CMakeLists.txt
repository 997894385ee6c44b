add_executable(one_allreduce one_allreduce.c)
target_link_libraries(one_allreduce PRIVATE hvd)
