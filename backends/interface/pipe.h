// A blocking, ordered, two-way connection between two ranks, on which send and recv run.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "backends/interface/group.h"

namespace hvd {

// One end of a pipe. One thread at a time uses it, and it must not outlive its PipeConnector.
//
// Every read has exactly the size of the write that it matches, and empty bytes need neither. A
// write returns when its bytes may be reused. Calls have no time limit. They throw an Error of kind
// kTransport once the pipe has ended, but what the peer wrote before that can still be read.
class Pipe {
 public:
  Pipe() = default;
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  // Ends the pipe. What this end has written still arrives.
  virtual ~Pipe() = default;

  // The peer calls read_text(), and then read() for the bytes.
  virtual void write(std::string_view text, std::span<const std::byte> bytes) = 0;
  // Like write(), if that is quick and needs no wait. Otherwise it writes nothing, and says so.
  virtual bool try_write(std::string_view /*text*/, std::span<const std::byte> /*bytes*/) {
    return false;
  }
  virtual void write_bytes(std::span<const std::byte> bytes) = 0;
  virtual std::string read_text() = 0;
  virtual void read(std::span<std::byte> room) = 0;

  // Whether the peer has ended the pipe, even if something is left to read.
  virtual bool has_ended() const = 0;
  // Ends the pipe from any thread, without waiting, and wakes the calls that wait at both ends.
  // What this end has written still arrives.
  virtual void break_off() = 0;
};

// Gets a pipe that a peer has opened, whose first call must be read_text(). It runs on a thread of
// the connector until that is destroyed, and must be quick.
using PipeHandler = std::function<void(std::unique_ptr<Pipe>)>;

// Opens pipes to the other members of a group, and passes those that they open to a PipeHandler.
class PipeConnector {
 public:
  PipeConnector() = default;
  PipeConnector(const PipeConnector&) = delete;
  PipeConnector& operator=(const PipeConnector&) = delete;
  virtual ~PipeConnector() = default;

  // Several threads may call it at once, but each member is called at most once. If the member
  // cannot be reached, this or the pipe's first calls throw an Error of kind kTransport.
  virtual std::unique_ptr<Pipe> open(int member, const InterruptCheck& check) = 0;
};

}  // namespace hvd
