add_library(hvd_header INTERFACE)
target_include_directories(hvd_header INTERFACE include)

hvd_add_layer(runtime/negotiation USES hvd_backends_reduce)
hvd_add_layer(runtime/timeline USES hvd_runtime_negotiation hvd_rendezvous)
hvd_add_layer(runtime/bootstrap USES hvd_backends_interface PRIVATE ${CMAKE_DL_LIBS})
hvd_add_layer(runtime/gpu USES hvd_runtime_bootstrap hvd_runtime_negotiation hvd_backends_gpu)
hvd_add_layer(runtime/engine USES hvd_runtime_gpu hvd_runtime_timeline hvd_backends)
hvd_add_layer(runtime/api USES hvd_runtime_engine hvd_header)

# What bindings link. They see hvd.h and nothing else.
add_library(hvd SHARED $<TARGET_OBJECTS:hvd_runtime_api>)
target_link_libraries(hvd PUBLIC $<BUILD_INTERFACE:hvd_header> PRIVATE hvd_runtime_engine)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map)
# It cannot be unloaded: its fork and exit handlers, and perhaps its threads, outlive a dlclose.
target_link_options(hvd PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
# In lib/ beside bin/, as in an install, where horovodrun looks for it.
set_target_properties(hvd PROPERTIES
  SOVERSION 1 LINK_DEPENDS ${exports} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
# scripts/abi-check reads the interface's types from this file's debug information.
set_source_files_properties(api/functions.cc PROPERTIES COMPILE_OPTIONS -g)
