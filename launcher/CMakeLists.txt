hvd_add_layer(launcher)
target_link_libraries(hvd_launcher PUBLIC hvd_rendezvous)
foreach(folder agent check cli elastic job mpi output plan pmi remote status supervisor system)
  add_subdirectory(${folder})
endforeach()

add_executable(horovodrun main.cc)
target_link_libraries(horovodrun PRIVATE hvd_launcher)
# Whoever builds it by name, as pip does, goes on to install these too.
add_dependencies(horovodrun horovodrun_documents)
