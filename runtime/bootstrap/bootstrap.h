// Finds the job that this process belongs to, and its rendezvous server.
//
// Under horovodrun, environment variables give both. Otherwise rank 0 hosts the server, and sends
// its address to the other ranks.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "backends/group.h"
#include "runtime/bootstrap/hosted_server.h"
#include "runtime/bootstrap/invitation.h"
#include "runtime/bootstrap/invitation_file.h"
#include "runtime/settings.h"

namespace hvd {

// A group of processes that the program has formed itself, such as an MPI communicator.
struct ProgramCommunicator {
  int rank = 0;
  int size = 1;
  Broadcast broadcast;
};

// The arguments of init. At most one of `ranks` and `communicator` is set.
struct JoinRequest {
  std::vector<int> ranks;
  std::optional<ProgramCommunicator> communicator;
  std::string agreement;
  InterruptCheck check;
};

// There is one for each process, since a hosted server outlives a shutdown. Not thread-safe.
class Bootstrap {
 public:
  Settings prepare(const Environment& environment, const JoinRequest& request);
  // Call it when the attempt to join has succeeded or failed.
  void conclude(bool has_joined);
  // Call it last, at a successful exit.
  void serve_to_the_end();

 private:
  struct Meeting {
    RendezvousAddress address;
    std::unique_ptr<HostedServer> server;  // On rank 0.
    std::optional<InvitationFile> file;    // On rank 0, until all have read it.
  };
  class Arranger;

  std::map<std::vector<int>, Meeting> meetings_;  // By Settings::members.
  std::optional<std::vector<int>> untried_;
  Meeting communicator_meeting_;
};

}  // namespace hvd
