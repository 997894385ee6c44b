#include "runtime/bootstrap/settings.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "common/variables.h"
#include "net/port_range.h"
#include "rendezvous/health/stall_limits.h"

namespace hvd {
namespace {

constexpr std::string_view kSharedMemory = "HOROVOD_SHM";
constexpr std::string_view kFusionThreshold = "HOROVOD_FUSION_THRESHOLD";
constexpr std::string_view kCacheCapacity = "HOROVOD_CACHE_CAPACITY";

constexpr std::int64_t kMaxInt32 = std::numeric_limits<std::int32_t>::max();
constexpr std::int64_t kMaxInt64 = std::numeric_limits<std::int64_t>::max();

template <typename T>
T required(std::optional<T> value, std::string_view name) {
  if (value) return *value;
  throw Error(ErrorKind::kInvalidArgument,
              fmt::format("{} is not set, though other variables make this process a rank of a "
                          "job. Start it with horovodrun and keep its HOROVOD_ variables, or "
                          "keep only HOROVOD_RANK=0 to run alone",
                          name));
}

void read_membership(const Environment& environment, Settings& settings) {
  using namespace variables;
  settings.size = static_cast<int>(environment.integer(kSize, 1, kMaxRanks).value_or(1));
  settings.rank = static_cast<int>(environment.integer(kRank, 0, settings.size - 1).value_or(0));
  settings.host = environment.text(kHostname).value_or(settings.host);
  if (const auto worker = environment.integer(kWorker, 0, kMaxInt32)) {
    settings.worker = static_cast<int>(*worker);
    settings.local_rank =
        static_cast<int>(required(environment.integer(kLocalRank, 0, kMaxRanks), kLocalRank));
  }
  const auto address = environment.text(kRendezvousAddress);
  if (!address && settings.size == 1 && !settings.worker) return;
  RendezvousAddress& rendezvous = settings.rendezvous.emplace();
  rendezvous.host = required(address, kRendezvousAddress);
  rendezvous.port = static_cast<std::uint16_t>(
      required(environment.integer(kRendezvousPort, 1, 65535), kRendezvousPort));
  rendezvous.secret = Secret(required(environment.text(kSecret), kSecret));
}

Tuning read_tuning(const Environment& environment) {
  Tuning tuning;
  tuning.allow_shared_memory = environment.toggle(kSharedMemory).value_or(true);
  if (const auto bytes = environment.integer(kFusionThreshold, 0, kMaxInt64)) {
    tuning.fusion_threshold = *bytes;
  }
  if (const auto entries = environment.integer(kCacheCapacity, 0, kMaxInt32)) {
    tuning.cache_capacity = *entries;
  }
  return tuning;
}

void read_stall_limits(const Environment& environment, Settings& settings) {
  const StallLimits limits = StallLimits::read(environment);
  settings.stall_warning = limits.warning;
  settings.stall_shutdown = limits.shutdown;
  settings.deadlock_shutdown = limits.deadlock;
  if (settings.rank == 0 && !limits.complaint.empty()) {
    settings.log().write(LogLevel::kWarning, limits.complaint);
  }
}

std::vector<int> read_cores(const Environment& environment) {
  constexpr std::string_view kName = "HOROVOD_THREAD_AFFINITY";
  std::vector<int> cores;
  for (const std::string& item : split_list(environment.text(kName).value_or(""))) {
    const auto core = parse_integer(item);
    if (!core || *core < 0 || *core > kMaxInt32) {
      throw Error(
          ErrorKind::kInvalidArgument,
          fmt::format("{} must be a list of cores, such as 0,8, but holds '{}'", kName, item));
    }
    cores.push_back(static_cast<int>(*core));
  }
  return cores;
}

}  // namespace

std::string Tuning::describe() const {
  return fmt::format("{}={:d} {}={} {}={}", kSharedMemory, allow_shared_memory, kFusionThreshold,
                     fusion_threshold, kCacheCapacity, cache_capacity);
}

void Settings::log_verbose(bool is_speaker, const std::string& text) const {
  Log(is_verbose && is_speaker ? LogLevel::kDebug : log_level, log_shows_time)
      .write(LogLevel::kInfo, text);
}

Settings Settings::read(const Environment& environment) {
  Settings settings;
  read_membership(environment, settings);
  settings.tuning = read_tuning(environment);
  PortRange::read(environment);  // Each listener reads it too, but a bad one fails every rank here.
  settings.interfaces = split_list(environment.text(variables::kInterfaces).value_or(""));
  if (const auto seconds = environment.integer(variables::kStartTimeout, 1, kMaxInt32)) {
    settings.start_limit = std::chrono::seconds(*seconds);
  }
  if (const auto seconds = environment.integer(variables::kSilenceLimit, 1, kMaxInt32)) {
    settings.silence_limit = std::chrono::seconds(*seconds);
  }
  // Horovod ignores an unknown level, and job scripts contain such values.
  settings.log_level = parse_log_level(environment.text(variables::kLogLevel).value_or(""))
                           .value_or(settings.log_level);
  settings.log_shows_time = !environment.toggle(variables::kLogHideTime).value_or(false);
  read_stall_limits(environment, settings);
  // In Horovod, "DYNAMIC" enables start_timeline(), which always works here.
  const std::string timeline = environment.text("HOROVOD_TIMELINE").value_or("");
  if (timeline != "DYNAMIC") settings.timeline_path = timeline;
  settings.timeline_marks_cycles =
      environment.toggle("HOROVOD_TIMELINE_MARK_CYCLES").value_or(false);
  settings.completes_on_stream =
      environment.toggle("HOROVOD_ENABLE_ASYNC_COMPLETION").value_or(false);
  settings.engine_cores = read_cores(environment);
  settings.is_verbose = environment.toggle(variables::kVerbose).value_or(false);
  return settings;
}

void narrow_to_subset(Settings& settings, const std::vector<int>& ranks) {
  if (ranks.empty()) return;
  std::vector<bool> is_listed(settings.size);
  for (const int rank : ranks) {
    if (rank < 0 || rank >= settings.size) {
      throw Error(ErrorKind::kInvalidArgument,
                  fmt::format("the list of ranks names {}, but the launch has only ranks 0 to {}",
                              rank, settings.size - 1));
    }
    if (is_listed[rank]) {
      throw Error(ErrorKind::kInvalidArgument,
                  fmt::format("the list of ranks names {} twice", rank));
    }
    is_listed[rank] = true;
  }
  if (std::cmp_equal(ranks.size(), settings.size) && std::ranges::is_sorted(ranks)) return;

  std::vector<int>& members = settings.members;
  if (is_listed[settings.rank]) {
    members = ranks;
  } else {
    for (int rank = 0; rank < settings.size; ++rank) {
      if (!is_listed[rank]) members.push_back(rank);
    }
    settings.log().write(LogLevel::kWarning,
                         fmt::format("rank {} is not in the list that it gave to init, so it forms "
                                     "a job with the others that are not, {} in all",
                                     settings.rank, members.size()));
  }
  settings.rank = static_cast<int>(std::ranges::find(members, settings.rank) - members.begin());
  settings.size = static_cast<int>(members.size());
}

}  // namespace hvd
