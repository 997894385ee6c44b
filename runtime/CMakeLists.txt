add_library(hvd_header INTERFACE)
target_include_directories(hvd_header INTERFACE include)

hvd_add_layer(runtime
  description.cc engine.cc executor.cc fusion.cc layout.cc operation_log.cc
  pending_operations.cc pipeline.cc process_sets.cc runtime.cc settings.cc
  api/arguments.cc api/init_options.cc api/last_error.cc api/operation_pool.cc
  api/stack_printer.cc
  bootstrap/bootstrap.cc bootstrap/foreign_launch.cc bootstrap/hosted_server.cc
  bootstrap/hydra.cc bootstrap/invitation.cc bootstrap/invitation_file.cc bootstrap/open_mpi.cc
  bootstrap/subset.cc
  gpu/batch_trigger.cc gpu/gpu_context.cc gpu/gpu_executor.cc gpu/gpu_use.cc gpu/staging.cc
  gpu/watchdog.cc
  mail/gpu_courier.cc mail/mail.cc mail/mailbox.cc mail/stream.cc
  timeline/recorder.cc timeline/timeline.cc timeline/trace_file.cc
  negotiation/description_cache.cc negotiation/mismatch.cc negotiation/negotiator.cc
  negotiation/round_message.cc negotiation/stand_in.cc)
target_link_libraries(hvd_runtime PUBLIC hvd_backends hvd_header
                      PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})

# What bindings link. They see hvd.h and nothing else.
add_library(hvd SHARED api/functions.cc api/process.cc)
target_link_libraries(hvd PUBLIC $<BUILD_INTERFACE:hvd_header> PRIVATE hvd_runtime)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map)
# It cannot be unloaded: its fork and exit handlers, and perhaps its threads, outlive a dlclose.
target_link_options(hvd PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
# In lib/ beside bin/, as in an install, where horovodrun looks for it.
set_target_properties(hvd PROPERTIES
  SOVERSION 1 LINK_DEPENDS ${exports} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
# scripts/abi-check reads the interface's types from this file's debug information.
set_source_files_properties(api/functions.cc PROPERTIES COMPILE_OPTIONS -g)
