// The choice of a pipe, matching, and sends that are held back.
#include "backends/point_to_point/point_to_point.h"

#include <sys/resource.h>

#include <catch2/catch.hpp>
#include <fstream>
#include <future>

#include "common/scope_exit.h"
#include "team.h"

namespace hvd::testing {
namespace {

// Its future gives the text that was sent or received, or that of the error. ThreadSanitizer cannot
// see the reference count of an exception that two threads share.
class TextRequest final : public Request {
 public:
  TextRequest(bool is_send, int peer, std::string tag, std::unique_ptr<std::string> text)
      : Request({is_send,
                 peer,
                 {std::move(tag), "", text->size()},
                 reinterpret_cast<std::byte*>(text->data()),
                 reinterpret_cast<std::byte*>(text->data())}),
        text_(std::move(text)) {}

  std::future<std::string> outcome() { return outcome_.get_future(); }

  BufferedMessage copy() const override {
    BufferedMessage message(terms().envelope);
    std::copy_n(terms().input, text_->size(), message.bytes.get());
    return message;
  }
  void deliver(const BufferedMessage& message) noexcept override {
    text_->assign(reinterpret_cast<const char*>(message.bytes.get()), message.envelope.size);
  }
  void finish(const Error* error) override {
    outcome_.set_value(error == nullptr ? *text_ : error->what());
  }

 private:
  std::unique_ptr<std::string> text_;
  std::promise<std::string> outcome_;
};

// Rank 0 sends to rank 1.
class TwoRanks {
 public:
  explicit TwoRanks(const PointToPoint::Options& options, const std::string& host = "localhost")
      : ranks_({"localhost", host}),
        sender_(ranks_.world(0), options),
        receiver_(ranks_.world(1), options) {}
  TwoRanks(const TwoRanks&) = delete;
  TwoRanks& operator=(const TwoRanks&) = delete;
  // Neither then waits to hear why the other has gone.
  ~TwoRanks() { fail(); }

  std::future<std::string> send(const std::string& tag, const std::string& text) {
    return submit(sender_, true, tag, text);
  }
  std::future<std::string> receive(const std::string& tag, std::size_t size) {
    return submit(receiver_, false, tag, std::string(size, '?'));
  }
  void fail() {
    const GenerationEnd ending{Error(ErrorKind::kJobFailed, "the job has failed")};
    for (PointToPoint* each : {&sender_, &receiver_}) each->on_generation_end(ending);
  }

  std::vector<std::string> held_back() {
    std::vector<std::string> tags;
    sender_.inspect([&](std::span<const Request* const> waiting) {
      for (const Request* request : waiting) tags.push_back(request->terms().envelope.tag);
    });
    return tags;
  }

 private:
  static std::future<std::string> submit(PointToPoint& at, bool is_send, const std::string& tag,
                                         const std::string& text) {
    auto request = std::make_unique<TextRequest>(is_send, is_send ? 1 : 0, tag,
                                                 std::make_unique<std::string>(text));
    std::future<std::string> outcome = request->outcome();
    at.submit(std::move(request));
    return outcome;
  }

  JoinedRanks ranks_;
  PointToPoint sender_;
  PointToPoint receiver_;
};

bool has_mapped_a_pipe() {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("memfd:hvd-pipe") != std::string::npos) return true;
  }
  return false;
}

TEST_CASE("messages go through shared memory where that is possible and allowed, or else TCP") {
  const std::string way = GENERATE("usual", "turned off", "two hosts", "ulimit -f");
  rlimit usual{};
  REQUIRE(::getrlimit(RLIMIT_FSIZE, &usual) == 0);
  const ScopeExit restore([&] { ::setrlimit(RLIMIT_FSIZE, &usual); });
  const rlimit tight{.rlim_cur = 1 << 20, .rlim_max = usual.rlim_max};
  if (way == "ulimit -f") REQUIRE(::setrlimit(RLIMIT_FSIZE, &tight) == 0);
  {
    TwoRanks ranks({.allow_shared_memory = way != "turned off"},
                   way == "two hosts" ? "other" : "localhost");
    CHECK(ranks.send("tag", "text").get() == "text");
    CHECK(ranks.receive("tag", 4).get() == "text");
    CHECK(has_mapped_a_pipe() == (way == "usual"));
  }
  CHECK_FALSE(has_mapped_a_pipe());
}

TEST_CASE("20,000 receives in reverse order each get their message, whichever end comes first") {
  constexpr int kCount = 20'000;
  TwoRanks ranks({});
  const bool sends_first = GENERATE(true, false);
  const auto send_all = [&] {
    for (int each = 0; each < kCount; ++each)
      ranks.send(std::to_string(each), std::to_string(-each));
    ranks.send("end", "");
    CHECK(ranks.receive("end", 0).get().empty());
  };
  if (sends_first) send_all();
  std::vector<std::future<std::string>> received(kCount);
  for (int each = kCount - 1; each >= 0; --each) {
    received[each] = ranks.receive(std::to_string(each), std::to_string(-each).size());
  }
  if (!sends_first) send_all();
  int right = 0;
  for (int each = 0; each < kCount; ++each) {
    if (received[each].get() == std::to_string(-each)) ++right;
  }
  CHECK(right == kCount);
}

TEST_CASE("sends beyond the receiver's capacity are held back, and are listed meanwhile") {
  TwoRanks ranks({.allow_shared_memory = GENERATE(true, false), .capacity = 10});
  CHECK(ranks.send("a", "123456").get() == "123456");
  CHECK(ranks.send("b", "789012").get() == "789012");
  CHECK(ranks.held_back().empty());
  auto third = ranks.send("c", "3");
  auto fourth = ranks.send("d", "4");
  while (ranks.held_back().empty()) std::this_thread::yield();
  CHECK(third.wait_for(std::chrono::milliseconds(20)) == std::future_status::timeout);
  CHECK(ranks.held_back() == std::vector<std::string>{"c", "d"});

  SECTION("until a receive makes room") {
    CHECK(ranks.receive("a", 6).get() == "123456");
    CHECK(fourth.get() == "4");
  }
  SECTION("until a receive waits for a later message") {
    CHECK(ranks.receive("d", 1).get() == "4");
    CHECK(ranks.receive("c", 1).get() == "3");
  }
  SECTION("until the job fails") {
    ranks.fail();
    CHECK(third.get() == "the job has failed");
    CHECK(fourth.get() == "the job has failed");
  }
  CHECK(ranks.held_back().empty());
}

}  // namespace
}  // namespace hvd::testing
