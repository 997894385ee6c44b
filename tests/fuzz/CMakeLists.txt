# Each target is built as bin/fuzz_<name>. With HVD_FUZZ it is a libFuzzer program. Otherwise it is
# a test that replays its seeds.

add_library(hvd_fuzz_support OBJECT target.cc)
target_include_directories(hvd_fuzz_support PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(hvd_fuzz_support PUBLIC fmt::fmt OpenSSL::SSL OpenSSL::Crypto hwy::hwy)
if(NOT HVD_FUZZ)
  target_sources(hvd_fuzz_support PRIVATE replay.cc)
  target_compile_options(hvd_fuzz_support PUBLIC -O1)
endif()

# hvd_add_fuzzer(<name> <sources>...) takes all the product's sources that the target needs, apart
# from common/. A fuzzing build compiles only those. Any other links only their objects, and so
# finds out when a list falls short.
function(hvd_add_fuzzer name)
  add_executable(fuzz_${name} ${name}.cc)
  target_link_libraries(fuzz_${name} PRIVATE hvd_fuzz_support hvd_common)
  if(HVD_FUZZ)
    list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/)
    target_sources(fuzz_${name} PRIVATE ${ARGN})
    target_compile_definitions(fuzz_${name} PRIVATE HWY_COMPILE_ONLY_SCALAR)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
    return()
  endif()
  foreach(source ${ARGN})
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET source FILENAME file)
    string(REPLACE / _ layer hvd_${folder})
    if(HVD_UNITY_BUILD)  # It has no object for each file.
      target_link_libraries(fuzz_${name} PRIVATE ${layer})
    else()
      target_sources(fuzz_${name} PRIVATE "$<FILTER:$<TARGET_OBJECTS:${layer}>,INCLUDE,/${file}>")
    endif()
  endforeach()
  add_test(NAME fuzz_${name} COMMAND fuzz_${name} ${CMAKE_CURRENT_SOURCE_DIR}/seeds/${name})
  set_tests_properties(fuzz_${name} PROPERTIES TIMEOUT 300)
endfunction()

hvd_add_fuzzer(announcements
  backends/reduce/complex.cc backends/reduce/integers.cc backends/reduce/neutral.cc
  backends/reduce/reduce.cc
  runtime/negotiation/mismatch.cc runtime/negotiation/negotiator.cc runtime/negotiation/operation.cc
  runtime/negotiation/round_message.cc)
hvd_add_fuzzer(frames
  launcher/agent/protocol.cc net/frame.cc net/handshake.cc net/key_pair.cc net/openssl.cc
  net/secret.cc net/tls.cc rendezvous/messages.cc)
hvd_add_fuzzer(hosts
  launcher/plan/allocation.cc launcher/plan/grid_engine.cc launcher/plan/hostfile.cc
  launcher/plan/hosts.cc launcher/plan/lsf.cc launcher/plan/pbs.cc launcher/plan/slurm.cc
  launcher/system/text.cc)
hvd_add_fuzzer(known_hosts launcher/remote/known_hosts.cc net/openssl.cc net/secret.cc)
