// The ranks of one job as threads, each with its session and its backend.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "subjects.h"
#include "support/local_job.h"

namespace hvd::testing {

// Ranks that have joined a job, and have no backend yet.
class JoinedRanks {
 public:
  // Creates one rank for each entry of `hosts`.
  explicit JoinedRanks(const std::vector<std::string>& hosts);
  explicit JoinedRanks(int size) : JoinedRanks(std::vector<std::string>(size, "localhost")) {}

  LocalJob& job() { return job_; }
  // The group of all ranks, as `rank` sees it.
  Group world(int rank) const;

 private:
  LocalJob job_;
  std::vector<std::unique_ptr<Session>> sessions_;
  std::vector<std::shared_ptr<Connector>> connectors_;
};

class Team {
 public:
  explicit Team(const Subject& subject);
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team();

  // Runs `body` on every rank at once. If one throws, all backends are aborted, so nobody hangs.
  void run(const std::function<void(int rank, Backend& backend)>& body);

  Backend& backend(int rank) const { return *backends_[rank]; }
  // Destroys the backend of a rank, which then takes no more part.
  void dismiss(int rank);
  void abort_all(const Error& cause);

 private:
  int size_;
  JoinedRanks ranks_;
  std::mutex mutex_;  // Keeps abort_all() off a backend that is being dismissed.
  std::vector<std::unique_ptr<Backend>> backends_;
};

}  // namespace hvd::testing
