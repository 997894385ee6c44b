#include "runtime/runtime.h"

#include <fmt/core.h>

#include <numeric>
#include <utility>

#include "backends/choose.h"
#include "common/record.h"
#include "rendezvous/network/address_choice.h"
#include "runtime/negotiation/round_message.h"

namespace hvd {
namespace {

// With --verbose one rank speaks for all who have made the same choice.
void narrate(const Settings& settings, bool is_speaker, const std::string& text) {
  const bool speaks = settings.is_verbose && is_speaker;
  const Log log(speaks ? LogLevel::kDebug : settings.log_level, settings.log_shows_time);
  log.write(LogLevel::kInfo, text);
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
  const Join join{settings.rank, settings.size, settings.host, settings.tuning.describe(),
                  settings.members};
  session_.emplace(*settings.rendezvous, join,
                   Patience{Deadline::after(settings.silence_limit), check}, settings.start_limit);
  layout_ = Layout::of(settings.rank, session_->welcome().host_of_rank);

  const Interface interface = choose_address(
      *session_,
      {settings.rank, settings.interfaces, settings.silence_limit, check, settings.log()});
  if (layout_.local_size < layout_.size) {
    narrate(settings, layout_.local_rank == 0,
            fmt::format("other hosts reach {} through {} ({})", settings.host, interface.name,
                        interface.address));
  }
  Group everybody{.session = &*session_,
                  .name = "world",
                  .members = std::vector<int>(settings.size),
                  .rank = settings.rank,
                  .address = interface.address,
                  .silence_limit = settings.silence_limit,
                  .log = settings.log()};
  std::iota(everybody.members.begin(), everybody.members.end(), 0);
  BackendChoice choice =
      choose_backend(everybody, settings.tuning.allow_shared_memory, merge_messages, check);
  narrate(settings, settings.rank == 0,
          fmt::format("CPU tensors go through {}{}{}", choice.backend->traits().name,
                      choice.refusal.empty() ? "" : ", because ", choice.refusal));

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
