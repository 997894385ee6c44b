// The variables through which the launcher tells a rank about its job.
#pragma once

#include <string_view>

namespace hvd {

// The largest job that the launcher plans and the runtime joins.
inline constexpr int kMaxRanks = 65536;
inline constexpr int kDefaultSilenceSeconds = 30;

namespace variables {

inline constexpr std::string_view kRank = "HOROVOD_RANK";
inline constexpr std::string_view kSize = "HOROVOD_SIZE";
inline constexpr std::string_view kLocalRank = "HOROVOD_LOCAL_RANK";
// Only in an elastic job, where ranks change: the launcher's fixed number for the process.
inline constexpr std::string_view kWorker = "HOROVOD_WORKER_ID";
inline constexpr std::string_view kHostname = "HOROVOD_HOSTNAME";
inline constexpr std::string_view kRendezvousAddress = "HOROVOD_GLOO_RENDEZVOUS_ADDR";
inline constexpr std::string_view kRendezvousPort = "HOROVOD_GLOO_RENDEZVOUS_PORT";
inline constexpr std::string_view kSecret = "HOROVOD_SECRET";
// A comma-separated list: the only interfaces that may carry tensors between hosts.
inline constexpr std::string_view kInterfaces = "HOROVOD_GLOO_IFACE";
// "LOW-HIGH": the only TCP ports to listen on.
inline constexpr std::string_view kPortRange = "HOROVOD_PORT_RANGE";
inline constexpr std::string_view kStartTimeout = "HOROVOD_START_TIMEOUT";
inline constexpr std::string_view kSilenceLimit = "HOROVOD_GLOO_TIMEOUT_SECONDS";
inline constexpr std::string_view kElasticTimeout = "HOROVOD_ELASTIC_TIMEOUT";
inline constexpr std::string_view kNoStallCheck = "HOROVOD_STALL_CHECK_DISABLE";
inline constexpr std::string_view kStallWarning = "HOROVOD_STALL_CHECK_TIME_SECONDS";
inline constexpr std::string_view kStallShutdown = "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS";
inline constexpr std::string_view kLogLevel = "HOROVOD_LOG_LEVEL";
inline constexpr std::string_view kLogHideTime = "HOROVOD_LOG_HIDE_TIME";
// Set by --torch-backend. The Python package reads it when PyTorch is imported.
inline constexpr std::string_view kTorchBackend = "HOROVOD_TORCH_BACKEND";
// Set by --verbose: the runtime says which backend it chose, and why.
inline constexpr std::string_view kVerbose = "HOROVOD_VERBOSE";

}  // namespace variables
}  // namespace hvd
