hvd_add_layer(launcher/system USES hvd_net)
hvd_add_layer(launcher/plan USES hvd_launcher_system)
hvd_add_layer(launcher/output USES hvd_launcher_plan)
hvd_add_layer(launcher/mpi USES hvd_launcher_plan)
hvd_add_layer(launcher/agent USES hvd_launcher_output hvd_rendezvous
              PRIVATE PkgConfig::HWLOC ${CMAKE_DL_LIBS})
# Only the headers of PMIx: the library is opened at run time, where a host has it.
target_include_directories(hvd_launcher_agent SYSTEM PRIVATE ${PMIX_INCLUDE_DIRS})
hvd_add_layer(launcher/remote USES hvd_launcher_agent PRIVATE OpenSSL::Crypto PkgConfig::LIBSSH2)
hvd_add_layer(launcher/supervisor USES hvd_launcher_agent)
hvd_add_layer(launcher/job USES hvd_launcher_remote hvd_launcher_supervisor)
# The variable names yaml-cpp's target, whose name changed in 0.8.
hvd_add_layer(launcher/cli USES hvd_launcher_job hvd_launcher_mpi
              PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json ${YAML_CPP_LIBRARIES})
add_subdirectory(cli/documents)

add_executable(horovodrun main.cc)
target_link_libraries(horovodrun PRIVATE hvd_launcher_cli)
# Whoever builds it by name, as pip does, goes on to install these too.
add_dependencies(horovodrun horovodrun_documents)
