#include "runtime/bootstrap/bootstrap.h"

#include <fmt/format.h>
#include <sys/resource.h>

#include <algorithm>
#include <asio/io_context.hpp>
#include <atomic>
#include <numeric>
#include <utility>

#include "common/thread.h"
#include "common/variables.h"
#include "net/dial.h"
#include "net/interfaces.h"
#include "runtime/bootstrap/mpi_broadcast.h"

namespace hvd {
namespace {

// The usual soft limit, which stays available to the rank's own program.
constexpr rlim_t kSpareDescriptors = 1024;

void make_room_for_connections(int count) {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = std::clamp(kSpareDescriptors + count, limit.rlim_cur, limit.rlim_max);
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

// Writes notices on a separate thread, since heartbeats must go on even if this rank's output is
// blocked. Notices are at least a second apart, so one is dropped if the last is still being
// written.
Server::EventHandler notice_writer(const Log& log) {
  return [log, is_busy = std::make_shared<std::atomic<bool>>()](const ServerEvent& event) {
    const auto* notice = std::get_if<server_event::Notice>(&event);
    if (notice == nullptr || is_busy->exchange(true)) return;
    start_thread("hvd-notice", [log, is_busy, own = *notice] {
      log.write(own.level, own.text);
      *is_busy = false;
    }).detach();
  };
}

}  // namespace

HostedServer::HostedServer(const Endpoint& endpoint, const Secret& secret, int job_size,
                           const Settings& settings)
    : loop_(std::make_unique<asio::io_context>(1)),
      server_(*loop_, endpoint, secret, job_size, settings.log(), notice_writer(settings.log()),
              settings.timeline_writer) {
  make_room_for_connections(job_size);
  thread_ = start_thread("hvd-server", [this] { loop_->run(); });
}

HostedServer::~HostedServer() {
  loop_->stop();
  if (thread_.joinable()) thread_.join();
}

void HostedServer::serve_to_the_end() {
  loop_->stop();
  thread_.join();
  loop_->restart();
  // Use a new thread, so that the caller's signal mask stays as it is.
  start_thread("hvd-server", [this] {
    server_.rank_exited(0, own_host_name(), "has reached the end of its program");
    while (server_.has_members()) loop_->run_one();
  }).join();
}

namespace {

constexpr std::string_view kDirectory = "HOROVOD_RENDEZVOUS_DIR";
constexpr std::string_view kNoMpiThreads = "HOROVOD_MPI_THREADS_DISABLE";

// Without horovodrun, nobody reports a rank that died before init, so that wait needs a limit.
constexpr std::chrono::seconds kDefaultStartLimit{600};
// We poll for the address file. The pause grows, to spare the file server of a large job.
constexpr std::chrono::milliseconds kFirstPause{5};
// An address that does not answer may be an earlier run's, so it is soon looked up again.
constexpr std::chrono::seconds kDialLimit{3};

std::string remedy() {
  return fmt::format(
      "Start the job with horovodrun; or set {} to a directory that all hosts share; or set {} to "
      "rank 0's host, {} to a free port, and {} to a random text",
      kDirectory, variables::kRendezvousAddress, variables::kRendezvousPort, variables::kSecret);
}

}  // namespace

// Hosts or finds the rendezvous server, for ranks that horovodrun did not start.
class Bootstrap::ServerFinder {
 public:
  ServerFinder(const Environment& environment, const Settings& settings, InterruptCheck check)
      : environment_(&environment), settings_(&settings), check_(std::move(check)) {}

  ServerHandle arrange(const ForeignLaunch& launch) const {
    if (settings_->rendezvous) return by_variables(launch);
    std::string refusal;
    if (launch.exchange != Exchange::kNone && !environment_->text(kDirectory)) {
      Broadcast broadcast;
      try {
        broadcast = broadcast_of(launch);
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::kSystem) throw;
        refusal =
            fmt::format("{} cannot pass the address on, since {}. ", launch.launcher, error.what());
      }
      if (broadcast) return by_broadcast(broadcast, launch.is_on_one_host);
    }
    try {
      return by_file(launch, refusal);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kSystem) throw;
      throw Error(ErrorKind::kSystem,
                  fmt::format("the ranks that {} started cannot find each other: {}. {}{}. {}",
                              launch.launcher, error.what(), refusal, remedy(), kAdviceToRunAlone));
    }
  }

  // A program's broadcast may cross the network in the clear. So if the ranks share a secret
  // already, it carries only a random text, from which each derives the new one.
  ServerHandle by_communicator(const Broadcast& broadcast, bool is_on_one_host) const {
    const auto shared = environment_->text(variables::kSecret);
    if (!shared) return by_broadcast(broadcast, is_on_one_host);
    const auto derive = [&](const Secret& salt) { return Secret(*shared).derive(salt.text()); };
    const Secret salt = Secret::generate();
    ServerHandle handle =
        settings_->rank == 0 ? host(is_on_one_host, derive(salt)) : ServerHandle();
    std::string encoded = encode_address({handle.address.host, handle.address.port, salt});
    broadcast(encoded);
    handle.address = accept(encoded);
    handle.address.secret = derive(handle.address.secret);
    return handle;
  }

 private:
  ServerHandle by_broadcast(const Broadcast& broadcast, bool is_on_one_host) const {
    ServerHandle handle = settings_->rank == 0 ? host(is_on_one_host) : ServerHandle();
    std::string encoded = encode_address(handle.address);
    broadcast(encoded);
    handle.address = accept(encoded);
    return handle;
  }

  Broadcast broadcast_of(const ForeignLaunch& launch) const {
    if (launch.exchange == Exchange::kPmi) {
      return pmi_broadcast(
          *environment_, launch.rank, launched_ranks(),
          {Deadline::after(settings_->start_limit.value_or(kDefaultStartLimit)), check_});
    }
    return open_mpi_broadcast(launch, launched_ranks(),
                              !environment_->toggle(kNoMpiThreads).value_or(false));
  }

  ServerHandle by_variables(const ForeignLaunch& launch) const {
    ServerHandle handle{*settings_->rendezvous};
    if (!settings_->members.empty()) {
      throw Error(
          ErrorKind::kInvalidArgument,
          fmt::format("{} names one port, so it cannot serve a list of ranks; set {} instead",
                      variables::kRendezvousPort, kDirectory));
    }
    if (settings_->rank == 0) {
      handle.server = std::make_unique<HostedServer>(
          Endpoint::any(handle.address.port), handle.address.secret, launch.size, *settings_);
    } else {
      await_server([&] { return handle.address; }, "");
    }
    return handle;
  }

  ServerHandle by_file(const ForeignLaunch& launch, const std::string& refusal) const {
    const AddressFile file = file_for(launch);
    if (settings_->rank != 0) {
      return {await_server([&] { return accept(file.read()); }, refusal + remedy())};
    }
    ServerHandle handle = host(launch.is_on_one_host);
    file.write(encode_address(handle.address));
    handle.file = file;
    return handle;
  }

  AddressFile file_for(const ForeignLaunch& launch) const {
    auto directory = environment_->text(kDirectory);
    if (!directory && launch.identity.empty()) {
      throw Error(ErrorKind::kSystem, "it gives the job no name by which to tell it from others");
    }
    if (const auto home = environment_->text("HOME"); !directory && home) {
      directory = *home + "/.horovod/rendezvous";
    }
    if (!directory) throw Error(ErrorKind::kSystem, "HOME is not set");
    // Add the host name for a one-host job: there torchrun gives 127.0.0.1:29500, as on all hosts
    // that share this home.
    return {*directory, fmt::format("{}host={} ranks={}", launch.identity,
                                    launch.is_on_one_host ? own_host_name() : "",
                                    fmt::join(launched_ranks(), ","))};
  }

  ServerHandle host(bool is_on_one_host, Secret secret = Secret::generate()) const {
    ServerHandle handle{{.host = "127.0.0.1", .secret = std::move(secret)}};
    if (!is_on_one_host) {
      handle.address.host =
          fmt::format("{}", fmt::join(list_addresses(settings_->interfaces), ","));
    }
    handle.server =
        std::make_unique<HostedServer>(is_on_one_host ? Endpoint::loopback() : Endpoint::any(),
                                       handle.address.secret, settings_->size, *settings_);
    handle.address.port = handle.server->port();
    return handle;
  }

  static RendezvousAddress accept(std::string_view encoded) {
    if (const auto address = decode_address(encoded)) return *address;
    throw Error(ErrorKind::kSystem, "what came from rank 0 is no rendezvous address");
  }

  // Rank 0 may be late, and the file may be left from an earlier run, so retry until the server
  // answers.
  RendezvousAddress await_server(const std::function<RendezvousAddress()>& find,
                                 const std::string& advice) const {
    const std::chrono::seconds limit = settings_->start_limit.value_or(kDefaultStartLimit);
    const WaitLimit wait_limit{Deadline::after(limit), check_};
    Deadline notice = Deadline::after(settings_->silence_limit);
    for (Clock::duration pause = kFirstPause;;
         pause = std::min(2 * pause, wait_limit.next_sleep())) {
      try {
        RendezvousAddress address = find();
        // A limit that is not asked every second takes the gap for a suspension.
        dial_encrypted(
            split_list(address.host), address.port, address.secret,
            {Deadline::after(std::min(kDialLimit, limit)), [&] { wait_limit.has_time_left(); }});
        return address;
      } catch (const Error& error) {
        if (error.kind() == ErrorKind::kInterrupted) throw;
        if (!wait_limit.has_time_left()) {
          throw Error(ErrorKind::kSystem,
                      fmt::format("rank 0 did not answer within {} s, the limit of {}: {}",
                                  limit.count(), variables::kStartTimeout, error.what()));
        }
        if (notice.has_passed() && settings_->rank == 1) {
          notice = Deadline::never();
          settings_->log().write(LogLevel::kWarning,
                                 fmt::format("still waiting for rank 0: {}. If it has called init, "
                                             "the ranks cannot find each other. {}",
                                             error.what(), advice));
        }
      }
      std::this_thread::sleep_for(pause);
    }
  }

  std::vector<int> launched_ranks() const {
    if (!settings_->members.empty()) return settings_->members;
    std::vector<int> ranks(settings_->size);
    std::iota(ranks.begin(), ranks.end(), 0);
    return ranks;
  }

  const Environment* environment_;
  const Settings* settings_;
  InterruptCheck check_;
};

Settings Bootstrap::prepare(const Environment& environment, const JoinRequest& request) {
  Settings settings = Settings::read(environment);
  settings.agreement = request.agreement;
  if (!timeline_writer_) timeline_writer_ = std::make_shared<TimelineWriter>(settings.log());
  settings.timeline_writer = timeline_writer_;
  if (settings.worker && (!request.ranks.empty() || request.communicator)) {
    throw Error(ErrorKind::kInvalidArgument,
                "the launcher chooses the ranks of an elastic job, so init takes neither a list of "
                "them nor a communicator");
  }
  const bool has_horovodrun = environment.text(variables::kRank).has_value();
  std::optional<ForeignLaunch> launch;
  try {
    if (!has_horovodrun) launch = find_foreign_launch(environment);
  } catch (const Error&) {
    if (!request.communicator) throw;  // A communicator knows the ranks itself.
  }
  if (!launch && !request.communicator) {
    narrow_to_subset(settings, request.ranks);
    return settings;
  }

  settings.rank = request.communicator ? request.communicator->rank : launch->rank;
  settings.size = request.communicator ? request.communicator->size : launch->size;
  settings.host = environment.text(variables::kHostname).value_or(own_host_name());
  settings.start_limit = settings.start_limit.value_or(kDefaultStartLimit);
  narrow_to_subset(settings, request.ranks);
  const ServerFinder finder(environment, settings, request.check);
  // Under mpirun, a subset of one rank still exchanges addresses, since the other launched ranks
  // wait for that.
  const bool is_alone = request.communicator ? settings.size == 1 : launch->size == 1;
  if (is_alone) {
    settings.rendezvous.reset();
  } else if (request.communicator) {
    // The communicator may have other members each time, so the server is not reused for the next
    // init.
    const bool is_on_one_host = has_horovodrun ? environment.text("HOROVOD_LOCAL_SIZE") ==
                                                     environment.text(variables::kSize)
                                               : launch && launch->is_on_one_host;
    communicator_server_ = finder.by_communicator(request.communicator->broadcast, is_on_one_host);
    settings.rendezvous = communicator_server_.address;
  } else {
    if (!servers_.contains(settings.members)) {
      servers_.emplace(settings.members, finder.arrange(*launch));
      untried_ = settings.members;
    }
    settings.rendezvous = servers_.at(settings.members).address;
  }
  if (settings.rendezvous) settings.rendezvous->is_in_rank_zero = true;
  settings.members.clear();  // A hosted server knows only the subset's ranks.
  return settings;
}

void Bootstrap::serve_to_the_end() {
  for (auto& [members, handle] : servers_) {
    if (handle.server) handle.server->serve_to_the_end();
  }
  if (communicator_server_.server) communicator_server_.server->serve_to_the_end();
  if (timeline_writer_) timeline_writer_->flush();
}

void Bootstrap::conclude(bool has_joined) {
  const auto members = std::exchange(untried_, std::nullopt);
  if (!members) return;
  if (const auto file = std::exchange(servers_.at(*members).file, std::nullopt)) file->remove();
  // Some ranks may never have received the address, so the next attempt starts afresh.
  if (!has_joined) servers_.erase(*members);
}

}  // namespace hvd
