// Finds the job that this process belongs to, and its rendezvous server.
//
// Under horovodrun, variables say both. Otherwise rank 0 hosts the server, and invites the others.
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

// A group of processes that the program has formed by its own means.
struct ProgramCommunicator {
  int rank = 0;
  int size = 1;
  Broadcast broadcast;
};

// What the caller of init asks for. At most one of the first two is given.
struct JoinRequest {
  std::vector<int> ranks;
  std::optional<ProgramCommunicator> communicator;
  std::string agreement;
  InterruptCheck check;
};

// One for each process, since a hosted server outlives a shutdown. One thread at a time.
class Bootstrap {
 public:
  Settings prepare(const Environment& environment, const JoinRequest& request);
  // Call it when the attempt to join is over, whichever way it went.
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
