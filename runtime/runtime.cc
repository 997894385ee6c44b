#include "runtime/runtime.h"

#include <fmt/core.h>

#include <numeric>
#include <utility>

#include "rendezvous/network/address_choice.h"

namespace hvd {

Runtime::Runtime(const Settings& settings, const InterruptCheck& check)
    : timeline_(settings.log()) {
  Group everybody{.name = "world",
                  .members = std::vector<int>(settings.size),
                  .rank = settings.rank,
                  .silence_limit = settings.silence_limit,
                  .log = settings.log()};
  std::iota(everybody.members.begin(), everybody.members.end(), 0);
  if (settings.rendezvous) join(settings, check, everybody);
  mail_.emplace(everybody);
  sets_.emplace(everybody, settings, timeline_, check);
  if (session_) {
    watch_ = session_->watch([this](const Ending& ending) {
      sets_->heed(ending);
      mail_->heed(ending);
    });
  }
  pin_engine(settings);
  if (!settings.timeline_path.empty())
    start_timeline(settings.timeline_path, settings.timeline_marks_cycles);
}

Runtime::~Runtime() { shut_down(); }

void Runtime::join(const Settings& settings, const InterruptCheck& check, Group& everybody) {
  std::string shared = settings.tuning.describe();
  if (!settings.agreement.empty()) shared += " " + settings.agreement;
  everybody.session = &session_.emplace(
      *settings.rendezvous,
      Join{settings.rank, settings.size, settings.host, shared, settings.members},
      Patience{Deadline::after(settings.silence_limit), check}, settings.start_limit);
  layout_ = Layout::of(settings.rank, session_->welcome().host_of_rank);

  const Interface interface = choose_address(
      *session_,
      {settings.rank, settings.interfaces, settings.silence_limit, check, settings.log()});
  everybody.address = interface.address;
  if (layout_.local_size == layout_.size) return;
  settings.narrate(layout_.local_rank == 0,
                   fmt::format("other hosts reach {} through {} ({})", settings.host,
                               interface.name, interface.address));
}

void Runtime::pin_engine(const Settings& settings) {
  const std::vector<int>& cores = settings.engine_cores;
  if (cores.empty()) return;
  std::string trouble;
  if (std::ssize(cores) < layout_.local_size) {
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

void Runtime::start_timeline(const std::string& path, bool marks_cycles) {
  if (layout_.rank == 0) timeline_.start(path, marks_cycles);
}

void Runtime::shut_down() {
  std::string progress = sets_->stop();
  mail_->stop();
  watch_.reset();
  if (session_) session_->leave(std::move(progress));
  sets_->close();
  timeline_.stop();
}

}  // namespace hvd
