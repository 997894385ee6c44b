# hvd_add_layer(<folder> [USES <targets>...] [PRIVATE <targets>...]) builds the sources of a folder,
# without its subfolders, as a library. The target for runtime/engine is hvd_runtime_engine.
#
# The source root is on nobody's include path. Each layer exports a directory that holds only a
# link to its own folder, so "folder/header.h" resolves only where that layer is among USES, and an
# include that points up the stack does not compile.
function(hvd_add_layer folder)
  cmake_parse_arguments(layer "" "" "USES;PRIVATE" ${ARGN})
  string(REPLACE / _ target hvd_${folder})
  foreach(used ${layer_USES} ${layer_PRIVATE})
    if(used MATCHES ^hvd_ AND NOT TARGET ${used})
      message(FATAL_ERROR "${folder} uses ${used}, which is not below it. Layers form no circle")
    endif()
  endforeach()
  file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${folder}/*.cc)
  add_library(${target} STATIC ${sources})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${HVD_UNITY_BUILD} UNITY_BUILD_BATCH_SIZE 0)
  target_link_libraries(${target} PUBLIC ${layer_USES} PRIVATE ${layer_PRIVATE})
  hvd_export_folder(${target} ${PROJECT_SOURCE_DIR}/${folder} ${folder})
endfunction()

function(hvd_export_folder target source_folder name)
  set(link ${PROJECT_BINARY_DIR}/layers/${target}/${name})
  cmake_path(GET link PARENT_PATH parent)
  file(MAKE_DIRECTORY ${parent})
  file(CREATE_LINK ${source_folder} ${link} SYMBOLIC)
  target_include_directories(${target} PUBLIC ${PROJECT_BINARY_DIR}/layers/${target})
endfunction()
