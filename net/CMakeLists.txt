hvd_add_layer(net USES hvd_common PRIVATE OpenSSL::SSL OpenSSL::Crypto)
target_include_directories(hvd_net SYSTEM PUBLIC ${ASIO_INCLUDE_DIR})
target_compile_definitions(hvd_net PUBLIC ASIO_SEPARATE_COMPILATION ASIO_NO_DEPRECATED)
# Otherwise Asio chooses its allocator by the order of each file's includes, and files then disagree.
target_compile_definitions(hvd_net PUBLIC ASIO_DISABLE_STD_ALIGNED_ALLOC)
if(HVD_SANITIZE MATCHES thread AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # GCC warns at each of Asio's fences. The sanitizer needs none of them: it sees Asio's mutexes.
  target_compile_options(hvd_net PUBLIC -Wno-tsan)
endif()
set_source_files_properties(asio_library.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
