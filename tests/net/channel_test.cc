// Channels, over a pair of sockets on one event loop.
#include <sys/socket.h>

#include <asio/io_context.hpp>
#include <catch2/catch.hpp>
#include <utility>

#include "common/error.h"
#include "net/channel.h"

namespace hvd {
namespace {

using Frames = std::vector<std::string>;

struct ChannelFixture {
  static constexpr std::size_t kMaxFrame = 4 << 20;

  ChannelFixture() {
    std::array<int, 2> ends{};
    REQUIRE(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0);
    sender = std::make_unique<Channel>(
        loop, Descriptor(ends[0]), kMaxFrame,
        Channel::Handlers{[](std::string_view) {}, [](const std::string&) {},
                          [this] { ++drains; }});
    const auto on_frame = [this](std::string_view frame) {
      frames.emplace_back(frame);
      if (frame == "refuse") throw Error(ErrorKind::kProtocol, "refused");
      if (frame == "destroy") receiver.reset();
    };
    receiver = std::make_unique<Channel>(
        loop, Descriptor(ends[1]), kMaxFrame,
        Channel::Handlers{on_frame, [this](const std::string& why) { reasons.push_back(why); }});
  }

  void run_until(const std::function<bool()>& condition) {
    while (!condition()) REQUIRE(loop.run_one_for(std::chrono::seconds(30)) == 1);
  }

  asio::io_context loop;
  std::unique_ptr<Channel> sender;
  std::unique_ptr<Channel> receiver;
  Frames frames;
  std::vector<std::string> reasons;
  int drains = 0;
};

TEST_CASE_METHOD(ChannelFixture, "what the kernel does not take is queued, and arrives in order") {
  const Frames sent{"first", std::string(kMaxFrame, 'x'), "", "last"};
  for (const std::string& frame : sent) sender->send(frame);
  CHECK(sender->queued_bytes() > 0);
  run_until([&] { return frames.size() == sent.size(); });
  CHECK((frames == sent));
  CHECK(sender->queued_bytes() == 0);
  CHECK(drains == 1);
}

TEST_CASE_METHOD(ChannelFixture, "the end is reported once, after the frames before it") {
  sender->send("last words");
  sender.reset();
  loop.run();
  CHECK(frames == Frames{"last words"});
  CHECK(reasons == Frames{"the other end closed it"});
}

TEST_CASE_METHOD(ChannelFixture, "a handler's error closes the channel and becomes the reason") {
  sender->send("refuse");
  sender->send("unheard");
  loop.run();
  CHECK(frames == Frames{"refuse"});
  CHECK(reasons == Frames{"refused"});
}

TEST_CASE_METHOD(ChannelFixture, "a handler may destroy its channel, and none runs afterwards") {
  sender->send("destroy");
  sender->send("unheard");
  loop.run();
  CHECK(frames == Frames{"destroy"});
  CHECK(reasons.empty());
}

}  // namespace
}  // namespace hvd
