# The files that `cmake --install` and the wheel install, apart from the Python modules. Both
# installations are relocatable.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

if(SKBUILD)
  # horovod/paths.py knows these folders too.
  set(bin_dir ${SKBUILD_SCRIPTS_DIR})
  set(data_dir ${SKBUILD_DATA_DIR}/share)
  set(man_dir ${data_dir}/man)
  set(lib_dir horovod)
  set(include_dir horovod/include)
  set(julia_dir horovod/julia)
  # A wheel cannot contain symbolic links, so it has only the file name that the loader asks for.
  set(name_link NAMELINK_SKIP)
  set(link_option -l:libhvd.so.1)
else()
  set(bin_dir ${CMAKE_INSTALL_BINDIR})
  set(data_dir ${CMAKE_INSTALL_DATADIR})
  set(man_dir ${CMAKE_INSTALL_MANDIR})
  set(lib_dir ${CMAKE_INSTALL_LIBDIR})
  set(include_dir ${CMAKE_INSTALL_INCLUDEDIR})
  set(julia_dir ${CMAKE_INSTALL_DATADIR}/hvd/julia)
  set(link_option -lhvd)
  set_target_properties(hvd PROPERTIES VERSION 1.${PROJECT_VERSION})
endif()

install(TARGETS horovodrun RUNTIME DESTINATION ${bin_dir})
set(document ${PROJECT_BINARY_DIR}/horovodrun)
install(FILES ${document}.man DESTINATION ${man_dir}/man1 RENAME horovodrun.1)
install(FILES ${document}.bash DESTINATION ${data_dir}/bash-completion/completions RENAME horovodrun)
install(FILES ${document}.zsh DESTINATION ${data_dir}/zsh/site-functions RENAME _horovodrun)
install(FILES ${document}.fish DESTINATION ${data_dir}/fish/vendor_completions.d)

install(TARGETS hvd EXPORT hvd
        LIBRARY DESTINATION ${lib_dir} ${name_link} INCLUDES DESTINATION ${include_dir})
install(FILES runtime/include/hvd.h runtime/include/hvd.hpp DESTINATION ${include_dir})
install(DIRECTORY bindings/julia/ DESTINATION ${julia_dir}/Horovod)

install(EXPORT hvd NAMESPACE hvd:: FILE hvd-targets.cmake DESTINATION ${lib_dir}/cmake/hvd)
# Every release is compatible with programs that were built against earlier ones.
write_basic_package_version_file(hvd-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/hvd-config.cmake ${PROJECT_BINARY_DIR}/hvd-config-version.cmake
        DESTINATION ${lib_dir}/cmake/hvd)

foreach(folder lib_dir include_dir)
  cmake_path(ABSOLUTE_PATH ${folder} BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX}
             OUTPUT_VARIABLE full_${folder})
endforeach()
file(RELATIVE_PATH include_from_lib ${full_lib_dir} ${full_include_dir})
configure_file(cmake/hvd.pc.in hvd.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/hvd.pc DESTINATION ${lib_dir}/pkgconfig)
