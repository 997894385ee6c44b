# The part of the wheel's toolchain file that is the same for every compiler. toolchain.sh sets
# WHEEL_ROOT to the folder in which it has installed the libraries.

# Find libraries only there, since the system's need the system's glibc.
set(CMAKE_FIND_ROOT_PATH "${WHEEL_ROOT}")
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
foreach(kind INCLUDE LIBRARY PACKAGE)
  set(CMAKE_FIND_ROOT_PATH_MODE_${kind} ONLY)
endforeach()
set(ENV{PKG_CONFIG_LIBDIR}
    "${WHEEL_ROOT}/usr/lib/pkgconfig:${WHEEL_ROOT}/usr/lib/${CMAKE_LIBRARY_ARCHITECTURE}/pkgconfig")
set(ENV{PKG_CONFIG_PATH} "")
set(Python_INCLUDE_DIR "${WHEEL_ROOT}/usr/include/python3.11")

# Each binary has a private libstdc++, since RHEL 8's is too old for C++20. libgcc_s stays shared,
# so that the process has one unwinder, and an exception can pass through anybody's frames.
foreach(kind EXE MODULE SHARED)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT "-static-libstdc++ -Wl,--exclude-libs,ALL,--as-needed")
endforeach()
