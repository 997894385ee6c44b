hvd_add_layer(common USES fmt::fmt Threads::Threads PRIVATE spdlog::spdlog ${CMAKE_DL_LIBS})
set_source_files_properties(version.cc PROPERTIES
  COMPILE_DEFINITIONS ROUNDEL_VERSION="${PROJECT_VERSION}")
