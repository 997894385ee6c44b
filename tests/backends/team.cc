#include "team.h"

#include <fmt/core.h>

#include <numeric>
#include <utility>

namespace hvd::testing {
namespace {

std::vector<std::string> host_names(const Subject& subject) {
  std::vector<std::string> names(subject.size, "localhost");
  for (std::size_t rank = 0; rank < subject.hosts.size(); ++rank) names[rank] = subject.hosts[rank];
  return names;
}

}  // namespace

JoinedRanks::JoinedRanks(const std::vector<std::string>& hosts)
    : job_(static_cast<int>(hosts.size())), sessions_(hosts.size()), connectors_(hosts.size()) {
  const int size = static_cast<int>(hosts.size());
  run_ranks(size, [&](int rank) {
    const Join join{.rank = rank, .size = size, .host = hosts[rank]};
    sessions_[rank] = std::make_unique<Session>(job_.address(), join, WaitLimit{});
    connectors_[rank] = std::make_shared<Connector>("127.0.0.1", std::chrono::seconds(30), Log());
  });
}

Group JoinedRanks::world(int rank) const {
  std::vector<int> members(sessions_.size());
  std::iota(members.begin(), members.end(), 0);
  return {.session = sessions_[rank].get(),
          .name = "world",
          .members = members,
          .rank = rank,
          .connector = connectors_[rank]};
}

Team::Team(const Subject& subject)
    : size_(subject.size), ranks_(host_names(subject)), backends_(size_) {
  const Subject::Make make = subject.prepare();
  run_ranks(size_, [&](int rank) { backends_[rank] = make(ranks_.world(rank)); });
}

// A rank that closes alone waits for its peers' delayed acknowledgements, so all close at once.
Team::~Team() {
  run_ranks(size_, [this](int rank) { dismiss(rank); });
}

void Team::run(const std::function<void(int, Backend&)>& body) {
  run_ranks(size_, [&](int rank) {
    try {
      if (backends_[rank]) body(rank, *backends_[rank]);
    } catch (const std::exception& thrown) {
      const Error cause(ErrorKind::kJobFailed, fmt::format("rank {}: {}", rank, thrown.what()));
      abort_all(cause);
      throw Error(cause);
    }
  });
}

void Team::dismiss(int rank) {
  std::unique_lock lock(mutex_);
  const std::unique_ptr<Backend> leaving = std::move(backends_[rank]);
  lock.unlock();
}

void Team::abort_all(const Error& cause) {
  const std::scoped_lock lock(mutex_);
  for (const auto& backend : backends_) {
    if (backend) backend->abort(cause);
  }
}

}  // namespace hvd::testing
