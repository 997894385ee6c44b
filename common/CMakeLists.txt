hvd_add_layer(common
  cores.cc data_type.cc descriptor.cc environment.cc error.cc log.cc nccl_library.cc
  rank_tally.cc thread.cc version.cc wire.cc)
target_link_libraries(hvd_common PUBLIC fmt::fmt Threads::Threads 
                      PRIVATE spdlog::spdlog ${CMAKE_DL_LIBS})
set_source_files_properties(version.cc PROPERTIES
  COMPILE_DEFINITIONS ROUNDEL_VERSION="${PROJECT_VERSION}")
