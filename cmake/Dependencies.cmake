# Finds all system dependencies, and lists every missing one in a single message.

function(hvd_stop_if_missing)
  if(NOT missing_packages)
    return()
  endif()
  list(REMOVE_DUPLICATES missing_packages)
  list(SORT missing_packages)
  list(JOIN missing_packages " " packages)
  # CMake does not wrap a line that starts with a space.
  message(FATAL_ERROR
    "Roundel cannot be built, since system packages are missing or too old. On Debian, run:\n"
    "  sudo apt-get install ${packages}\n"
    "Elsewhere, install their equivalents, or use Roundel's wheel, which needs none of them.")
endfunction()

macro(hvd_need debian_package result)
  if(NOT ${result})
    list(APPEND missing_packages ${debian_package})
  endif()
endmacro()

macro(hvd_find debian_package name)
  find_package(${name} ${ARGN} QUIET)
  hvd_need(${debian_package} ${name}_FOUND)
endmacro()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  # Nothing can be searched for without a compiler, so the message lists all the packages.
  unset(CMAKE_CXX_COMPILER CACHE)
  file(READ scripts/build-packages.txt listing)
  string(REGEX REPLACE "#[^\n]*" "" listing "${listing}")
  string(REGEX MATCHALL "[^ \n]+" missing_packages "${listing}")
  hvd_stop_if_missing()
endif()
enable_language(C CXX)

find_package(Threads REQUIRED)
hvd_find(libcli11-dev CLI11 2.1)
hvd_find(libfmt-dev fmt)
hvd_find(libgloo-dev Gloo)
hvd_find(libhwy-dev hwy)
hvd_find(libspdlog-dev spdlog)
hvd_find(libssl-dev OpenSSL 1.1.1 COMPONENTS Crypto SSL)
hvd_find(libyaml-cpp-dev yaml-cpp 0.7)
if(TARGET yaml-cpp::yaml-cpp) # Version 0.8.0 has renamed its target, but not in this variable.
  set(YAML_CPP_LIBRARIES yaml-cpp::yaml-cpp)
endif()
hvd_find(nlohmann-json3-dev nlohmann_json)
find_path(ASIO_INCLUDE_DIR asio/io_context.hpp)
hvd_need(libasio-dev ASIO_INCLUDE_DIR)

hvd_find(pkg-config PkgConfig)
if(PkgConfig_FOUND)
  pkg_check_modules(HWLOC QUIET IMPORTED_TARGET hwloc>=2)
  pkg_check_modules(LIBSSH2 QUIET IMPORTED_TARGET libssh2>=1.9)
  pkg_check_modules(PMIX QUIET pmix>=3)
endif()
hvd_need(libhwloc-dev HWLOC_FOUND)
hvd_need(libssh2-1-dev LIBSSH2_FOUND)
hvd_need(libpmix-dev PMIX_FOUND)

if(SKBUILD)
  hvd_find(python3-dev Python 3.8 COMPONENTS Interpreter Development.Module)
  hvd_find(libdlpack-dev dlpack)
endif()
if(HVD_BUILD_TESTS)
  hvd_find(catch2 Catch2 2.13)
endif()
hvd_stop_if_missing()
