# hvd_add_layer(<folder> <sources>...) builds the current folder as the library hvd_<folder>.
#
# The source root is on nobody's include path. Each layer exports a directory that holds only a
# link to its own folder, so "folder/header.h" resolves only where that layer is linked, and an
# include that points up the stack does not compile.
function(hvd_add_layer folder)
  add_library(hvd_${folder} STATIC ${ARGN})
  hvd_export_folder(hvd_${folder} ${folder})
endfunction()

function(hvd_export_folder target folder)
  set(root ${PROJECT_BINARY_DIR}/layers/${target})
  file(MAKE_DIRECTORY ${root})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${root}/${folder} SYMBOLIC)
  target_include_directories(${target} PUBLIC ${root})
endfunction()
