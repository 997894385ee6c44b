# TensorFlow is not needed to build this: its functions are looked up when it loads the file.
add_library(hvd_tensorflow MODULE
  c_api.cc call.cc collectives.cc fault.cc node.cc old_versions.cc plugin.cc step.cc xla.cc)
target_link_libraries(hvd_tensorflow PRIVATE hvd Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(hvd_tensorflow PROPERTIES INSTALL_RPATH $ORIGIN)

install(TARGETS hvd_tensorflow LIBRARY DESTINATION horovod)
