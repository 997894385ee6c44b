add_library(hvd_mxnet MODULE bridge.cc dispatcher.cc)
target_link_libraries(hvd_mxnet PRIVATE hvd Threads::Threads)
set_target_properties(hvd_mxnet PROPERTIES INSTALL_RPATH $ORIGIN)

install(TARGETS hvd_mxnet LIBRARY DESTINATION horovod)
