#include "runtime/api/runtime.h"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <iterator>
#include <numeric>
#include <system_error>
#include <utility>
#include <vector>

#include "net/address_choice.h"
#include "runtime/gpu/gpu_context.h"

namespace hvd {

RankLayout RankLayout::of(int rank, std::span<const int> host_of_rank,
                          std::span<const int> local_ranks) {
  std::vector<int> ranks_on_host(*std::max_element(host_of_rank.begin(), host_of_rank.end()) + 1);
  std::vector<int> counted;
  for (const int host : host_of_rank) counted.push_back(ranks_on_host[host]++);
  if (local_ranks.empty()) local_ranks = counted;

  const int host = host_of_rank[rank];
  RankLayout layout{.rank = rank,
                    .size = static_cast<int>(host_of_rank.size()),
                    .local_rank = local_ranks[rank],
                    .local_size = ranks_on_host[host],
                    .cross_size = 0};
  for (int other = 0; other < layout.size; ++other) {
    if (local_ranks[other] != layout.local_rank) continue;
    ++layout.cross_size;
    if (host_of_rank[other] < host) ++layout.cross_rank;
  }
  layout.is_homogeneous = std::all_of(ranks_on_host.begin(), ranks_on_host.end(),
                                      [&](int ranks) { return ranks == layout.local_size; });
  return layout;
}

namespace {

Join join_message_of(const Settings& settings) {
  const auto count = [](std::chrono::seconds time) { return static_cast<int>(time.count()); };
  std::string shared = settings.tuning.describe();
  if (!settings.agreement.empty()) shared += " " + settings.agreement;
  return {.rank = settings.worker.value_or(settings.rank),
          .size = settings.size,
          .host = settings.host,
          .shared_settings = std::move(shared),
          .members = settings.members,
          .limits = {count(settings.silence_limit), count(settings.stall_warning),
                     count(settings.stall_shutdown), count(settings.deadlock_shutdown)},
          .is_elastic = settings.worker.has_value(),
          .local_rank = settings.local_rank};
}

// The rendezvous server opens the file, and may have another working directory.
std::string absolute_path(const std::string& path) {
  std::error_code error;
  const std::string absolute = std::filesystem::absolute(path, error);
  return error ? path : absolute;
}

}  // namespace

Runtime::Runtime(const Settings& settings, const InterruptCheck& check) : log_(settings.log()) {
  while (!try_to_connect(settings, check)) {
  }
  if (session_) {
    watch_ = session_->watch([this](const GenerationEnd& ending) { on_generation_end(ending); });
    report_health(settings);
  }
  pin_engine(settings);
}

Runtime::~Runtime() { shut_down(); }

// Returns false if an elastic job's generation failed while it was connecting, so that we join the
// next.
bool Runtime::try_to_connect(const Settings& settings, const InterruptCheck& check) {
  if (settings.rendezvous) join(settings, check);
  prepare_timeline(settings);
  try {
    connect(settings, check);
    return true;
  } catch (const Error& error) {
    if (!session_ || error.kind() == ErrorKind::kInterrupted) throw;
    const Error cause = session_->await_root_cause(error);
    session_->report_interruption("init");
    if (!settings.worker || cause.kind() != ErrorKind::kJobFailed) throw Error(cause);
    point_to_point_.reset();
    timeline_.reset();
    session_.reset();
    return false;
  } catch (const std::system_error& error) {  // From Asio, or from starting a thread.
    const Error fault = system_error("connect to the other ranks", error.code().value());
    throw session_ ? session_->await_root_cause(fault) : fault;
  }
}

void Runtime::join(const Settings& settings, const InterruptCheck& check) {
  // An elastic job's launcher applies its own start limit, and knows which workers it still waits
  // for.
  session_.emplace(*settings.rendezvous, join_message_of(settings),
                   WaitLimit{Deadline::after(settings.silence_limit), check},
                   settings.worker ? std::nullopt : settings.start_limit, settings.stack_source);
  const Welcome& welcome = session_->welcome();
  layout_ = RankLayout::of(welcome.rank, welcome.host_of_rank, welcome.local_ranks);
}

void Runtime::connect(const Settings& settings, const InterruptCheck& check) {
  Group everybody{.session = session_ ? &*session_ : nullptr,
                  .name = "world",
                  .members = std::vector<int>(layout_.size),
                  .rank = layout_.rank,
                  .heap = settings.heap,
                  .silence_limit = settings.silence_limit,
                  .log = settings.log()};
  std::iota(everybody.members.begin(), everybody.members.end(), 0);
  if (session_) {
    everybody.connector = std::make_shared<Connector>(find_address(settings, check),
                                                      settings.silence_limit, settings.log());
  }
  gpu_ = std::make_unique<GpuContext>(settings, layout_.rank, everybody.session);
  point_to_point_.emplace(everybody, settings.tuning.allow_shared_memory, *gpu_, *timeline_);
  sets_.emplace(everybody, settings, *timeline_, *gpu_, check);
}

std::string Runtime::find_address(const Settings& settings, const InterruptCheck& check) {
  const Interface interface = session_->choose_address(
      {settings.interfaces, settings.silence_limit, check, settings.log()});
  if (layout_.local_size == layout_.size) return interface.address;
  settings.log_verbose(layout_.local_rank == 0,
                       fmt::format("other hosts reach {} through {} ({})", settings.host,
                                   interface.name, interface.address));
  return interface.address;
}

// No rank gets through init without rank 0, so all record from their first operation.
void Runtime::prepare_timeline(const Settings& settings) {
  if (session_) {
    timeline_.emplace(*session_);
  } else {
    timeline_.emplace(settings.timeline_writer ? settings.timeline_writer
                                               : std::make_shared<TimelineWriter>(log_));
  }
  if (settings.timeline_path.empty()) return;
  timeline_->control({TimelineRequest::Action::kStartOnce, absolute_path(settings.timeline_path),
                      settings.timeline_marks_cycles});
}

void Runtime::report_health(const Settings& settings) {
  reporting_ = session_->health().report([this] {
    Activity activity = sets_->activity();
    activity.push_back(point_to_point_->activity());
    std::ranges::move(gpu_->watchdog().activity(), std::back_inserter(activity));
    return activity;
  });
  usage_reporting_ = session_->health().report_usage(
      [this, sample_program = settings.sample_program,
       last = to_timestamp(Clock::now())](bool is_at_standstill) mutable {
        const std::uint64_t now = to_timestamp(Clock::now());
        Usage usage{.microseconds = now - std::exchange(last, now), .queues = sets_->usage()};
        usage.queues.push_back(point_to_point_->usage());
        if (sample_program) sample_program(usage, is_at_standstill);
        return usage;
      });
}

void Runtime::pin_engine(const Settings& settings) {
  const std::vector<int>& cores = settings.engine_cores;
  if (cores.empty()) return;
  std::string trouble;
  if (std::ssize(cores) < std::max(layout_.local_size, layout_.local_rank + 1)) {
    trouble =
        fmt::format("lists {} cores for {} ranks of this host", cores.size(), layout_.local_size);
  } else if (!engine().pin(cores[layout_.local_rank])) {
    trouble =
        fmt::format("names core {}, which this process may not use", cores[layout_.local_rank]);
  } else {
    return;
  }
  settings.log().write(LogLevel::kError,
                       fmt::format("HOROVOD_THREAD_AFFINITY {}, so no thread is pinned", trouble));
}

void Runtime::warn_once(const std::string& topic, const std::string& text) {
  if (const std::scoped_lock lock(topics_mutex_); !warned_topics_.insert(topic).second) return;
  if (session_ && session_->has_launcher()) return session_->warn({topic, text});
  log_.write(LogLevel::kWarning, text);
}

void Runtime::start_timeline(const std::string& path, bool marks_cycles) {
  timeline_->control({TimelineRequest::Action::kStart, absolute_path(path), marks_cycles});
}

void Runtime::on_generation_end(const GenerationEnd& ending) {
  sets_->on_generation_end(ending);
  point_to_point_->on_generation_end(ending);
  gpu_->on_generation_end(ending);
}

void Runtime::abort(const std::string& cause) {
  const Error own(ErrorKind::kJobFailed, "this rank " + cause);
  // Another rank may have failed first, and all should name the same cause.
  on_generation_end({session_ ? session_->fail_job(cause).value_or(own) : own});
}

void Runtime::shut_down() {
  std::string progress = sets_->stop();
  point_to_point_->stop();
  // Tell the peers first: one may launch the work that our GPU waits for only once it knows that
  // our other operations are cancelled. We stay connected until then, so that a failure or a stall
  // can end the wait.
  if (session_ && gpu_->last_used() != nullptr) session_->announce_departure(progress);
  gpu_->drain();
  watch_.reset();
  reporting_.reset();
  usage_reporting_.reset();
  if (timeline_->is_on()) timeline_->control({TimelineRequest::Action::kFlush});
  if (session_) session_->leave(std::move(progress));
  sets_->close();
  gpu_->communicators().close(std::nullopt);
}

}  // namespace hvd
