add_link_options(LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

add_subdirectory(python)
add_subdirectory(mxnet)
add_subdirectory(tensorflow)
