# horovodrun's man page and completions: each file here, with the options filled in.
add_executable(fill_in_options fill_in_options.cc)
target_link_libraries(fill_in_options PRIVATE hvd_launcher_cli)

foreach(format bash fish man zsh)
  set(template ${CMAKE_CURRENT_SOURCE_DIR}/horovodrun.${format})
  set(document ${PROJECT_BINARY_DIR}/horovodrun.${format})
  add_custom_command(OUTPUT ${document} COMMAND fill_in_options ${template} ${document}
                     DEPENDS fill_in_options ${template} VERBATIM)
  list(APPEND documents ${document})
endforeach()
add_custom_target(horovodrun_documents DEPENDS ${documents})
