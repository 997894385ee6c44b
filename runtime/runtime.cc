#include "runtime/runtime.h"

#include <fmt/core.h>

#include <numeric>
#include <utility>

#include "backends/choose.h"
#include "common/record.h"
#include "runtime/negotiation/round_message.h"

namespace hvd {
namespace {

void log_choice(const Settings& settings, const BackendChoice& choice) {
  // With --verbose one rank speaks for all, since all have made the same choice.
  const bool speaks = settings.is_verbose && settings.rank == 0;
  const Log log(speaks ? LogLevel::kDebug : settings.log_level, settings.log_shows_time);
  log.write(LogLevel::kInfo,
            fmt::format("CPU tensors go through {}{}{}", choice.backend->traits().name,
                        choice.refusal.empty() ? "" : ", because ", choice.refusal));
}

}  // namespace

Runtime::Runtime(const Settings& settings, const InterruptCheck& check) {
  if (settings.rendezvous) {
    join(settings, check);
  } else {
    engine_.emplace(make_solo_backend(), 0, 1, settings.tuning, nullptr);
  }
}

Runtime::~Runtime() { shut_down(); }

void Runtime::join(const Settings& settings, const InterruptCheck& check) {
  session_.emplace(*settings.rendezvous,
                   Join{settings.rank, settings.size, settings.host, settings.tuning.describe()},
                   Patience{Deadline::after(settings.silence_limit), check});
  layout_ = Layout::of(settings.rank, session_->welcome().host_of_rank);

  Group everybody{.session = &*session_,
                  .name = "world",
                  .members = std::vector<int>(settings.size),
                  .rank = settings.rank,
                  .silence_limit = settings.silence_limit,
                  .log = Log(settings.log_level, settings.log_shows_time)};
  std::iota(everybody.members.begin(), everybody.members.end(), 0);
  BackendChoice choice =
      choose_backend(everybody, settings.tuning.allow_shared_memory, merge_messages, check);
  log_choice(settings, choice);

  engine_.emplace(std::move(choice.backend), settings.rank, settings.size, settings.tuning,
                  [this](const std::string& cause) { session_->report_failure(cause); });
  watch_ = session_->watch([this](const Ending& ending) { heed(ending); });
}

void Runtime::heed(const Ending& ending) {
  if (ending.progress) {
    engine_->fail_after(decode_record<std::uint64_t>(*ending.progress), ending.error);
  } else {
    engine_->fail(ending.error);
  }
}

void Runtime::shut_down() {
  const std::uint64_t finished_rounds = engine_->stop();
  watch_.reset();
  if (session_) session_->leave(encode_record(finished_rounds));
  engine_->close();
}

}  // namespace hvd
