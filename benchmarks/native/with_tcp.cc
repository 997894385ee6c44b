// Plain TCP between two ranks, as the yardstick for a link. horovodrun only starts its ranks.
//
// TCP_HOST is the host of rank 0. A large transfer uses TCP_STREAMS connections, each of which
// takes the next chunk when it has room, so that none idles while another has much left to send.
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <functional>
#include <future>
#include <stdexcept>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#include "contender.h"

namespace benchmark {
namespace {

constexpr const char* kPort = "29500";
constexpr std::size_t kChunkLength = std::size_t{32} * 1024;
constexpr int kMostUnsentBytes = 256 * 1024;
// Any socket accepts this many values without waiting for its peer.
constexpr std::size_t kMostSummed = 1024;

struct Connections {
  Place place{};
  int control = -1;  // Carries the small sums.
  std::vector<int> streams;
};

Connections& connections() {
  static Connections only;
  return only;
}

int checked(int result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return result;
}

void set_option(int socket, int level, int option, int value) {
  checked(setsockopt(socket, level, option, &value, sizeof value), "setsockopt");
}

int open_socket() { return checked(socket(AF_INET, SOCK_STREAM, 0), "socket"); }

int listen_at(const addrinfo& address) {
  const int listener = open_socket();
  set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  checked(bind(listener, address.ai_addr, address.ai_addrlen), "bind");
  checked(listen(listener, SOMAXCONN), "listen");
  return listener;
}

int dial(const addrinfo& address) {
  while (true) {
    const int socket = open_socket();
    const int result = connect(socket, address.ai_addr, address.ai_addrlen);
    if (result == 0 || errno != ECONNREFUSED) {
      checked(result, "connect");
      return socket;
    }
    close(socket);
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

void send_all(int socket, std::span<const std::byte> bytes, int flags = 0) {
  while (!bytes.empty()) {
    const auto sent = static_cast<int>(send(socket, bytes.data(), bytes.size(), flags));
    bytes = bytes.subspan(checked(sent, "send"));
  }
}

void receive_all(int socket, std::span<std::byte> room) {
  while (!room.empty()) {
    const auto received = static_cast<int>(recv(socket, room.data(), room.size(), MSG_WAITALL));
    if (received == 0) throw std::runtime_error("the peer has closed its connection");
    room = room.subspan(checked(received, "recv"));
  }
}

std::span<float> chunk_at(std::span<float> values, std::size_t start) {
  return values.subspan(start, std::min(kChunkLength, values.size() - start));
}

// Each chunk follows its place in the tensor. A place past the end closes the stream's share.
void send_chunks(int socket, std::span<float> input, std::atomic<std::size_t>& next) {
  while (true) {
    const std::size_t start = next.fetch_add(kChunkLength);
    const bool is_past_end = start >= input.size();
    send_all(socket, std::as_bytes(std::span(&start, 1)), is_past_end ? 0 : MSG_MORE);
    if (is_past_end) return;
    send_all(socket, std::as_bytes(chunk_at(input, start)));
  }
}

void receive_chunks(int socket, std::span<float> output) {
  while (true) {
    std::size_t start = 0;
    receive_all(socket, std::as_writable_bytes(std::span(&start, 1)));
    if (start >= output.size()) return;
    receive_all(socket, std::as_writable_bytes(chunk_at(output, start)));
  }
}

// Either span may be empty.
void transfer(std::span<float> input, std::span<float> output) {
  std::atomic<std::size_t> next = 0;
  std::vector<std::future<void>> threads;
  for (const int socket : connections().streams) {
    if (!input.empty()) {
      threads.push_back(std::async(std::launch::async, send_chunks, socket, input, std::ref(next)));
    }
    if (!output.empty()) {
      threads.push_back(std::async(std::launch::async, receive_chunks, socket, output));
    }
  }
  for (std::future<void>& thread : threads) thread.get();
}

void sum(std::span<float> input, std::span<float> output) {
  std::vector<float> theirs(input.size());
  send_all(connections().control, std::as_bytes(input));
  receive_all(connections().control, std::as_writable_bytes(std::span(theirs)));
  std::ranges::transform(input, theirs, output.begin(), std::plus());
}

}  // namespace

Place join_job() {
  Connections& own = connections();
  own.place = {std::stoi(variable("HOROVOD_RANK")), std::stoi(variable("HOROVOD_SIZE"))};
  if (own.place.size != 2) throw std::runtime_error("plain TCP is timed between two ranks");
  addrinfo hints{};
  hints.ai_family = AF_INET;
  addrinfo* address = nullptr;
  if (getaddrinfo(variable("TCP_HOST").c_str(), kPort, &hints, &address) != 0) {
    throw std::runtime_error("TCP_HOST names no host");
  }
  const int listener = own.place.rank == 0 ? listen_at(*address) : -1;
  const auto connect_next = [&] {
    const int socket =
        listener < 0 ? dial(*address) : checked(accept(listener, nullptr, nullptr), "accept");
    set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, kMostUnsentBytes);
    return socket;
  };
  own.control = connect_next();
  own.streams.resize(std::stoul(variable("TCP_STREAMS")));
  std::ranges::generate(own.streams, connect_next);
  freeaddrinfo(address);
  return own.place;
}

void run(Collective collective, std::span<float> input, std::span<float> output) {
  if (collective == Collective::kAllreduce && input.size() <= kMostSummed) {
    return sum(input, output);
  }
  if (collective == Collective::kExchange) return transfer(input, output);
  if (collective != Collective::kSend) {
    throw std::runtime_error("plain TCP has only send, exchange and a small allreduce");
  }
  return connections().place.is_sender() ? transfer(input, {}) : transfer({}, output);
}

void leave_job() {}

}  // namespace benchmark
