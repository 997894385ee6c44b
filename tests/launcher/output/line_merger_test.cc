#include <catch2/catch.hpp>

#include "launcher/output/last_lines.h"
#include "launcher/output/line_merger.h"

namespace hvd::launcher {
namespace {

using namespace std::string_literals;

constexpr Source kZero{0, Stream::kStdout};
constexpr Source kOne{1, Stream::kStderr};

TEST_CASE("the tagged text is the same wherever the input is cut") {
  const std::string input = "a\0\xff\n\nb\r\nc\rd\r\r\nlast"s;
  const std::size_t hold_limit = GENERATE(0, 2, 100);
  for (std::size_t step = 1; step <= input.size(); ++step) {
    LineMerger merger(hold_limit);
    std::string merged;
    for (std::size_t at = 0; at < input.size(); at += step) {
      merged += merger.add(kZero, input.substr(at, step), "");
    }
    merged += merger.flush(kZero, "");
    CHECK(merged ==
          "[0]<stdout>:a\0\xff\n[0]<stdout>:\n[0]<stdout>:b\r\n[0]<stdout>:c\r[0]<stdout>:d\r"
          "[0]<stdout>:\r\n[0]<stdout>:last"s);
  }
}

TEST_CASE("an unfinished line is held while other ranks write") {
  LineMerger merger(100);
  CHECK(merger.add(kZero, "hel", "").empty());
  CHECK(merger.add(kOne, "other\n", "noon") == "noon[1]<stderr>:other\n");
  CHECK(merger.add(kZero, "lo\n", "") == "[0]<stdout>:hello\n");
  CHECK(merger.flush(kZero, "").empty());
}

TEST_CASE("a line that is too long to hold is broken only if another rank cuts in") {
  LineMerger merger(3);
  CHECK(merger.add(kZero, "abcd", "") == "[0]<stdout>:abcd");
  CHECK(merger.add(kZero, "efgh", "") == "efgh");
  CHECK(merger.add(kOne, "x\n", "") == "\n[1]<stderr>:x\n");
  CHECK(merger.add(kZero, "i\n", "") == "[0]<stdout>:i\n");
}

TEST_CASE("a prompt that another rank interrupts starts again in full") {
  LineMerger merger(100);
  merger.add(kZero, "(Pdb) ", "");
  CHECK(merger.show(kZero, "") == "[0]<stdout>:(Pdb) ");
  CHECK(merger.show(kZero, "").empty());
  SECTION("but only then") { CHECK(merger.add(kZero, "42\n", "") == "42\n"); }
  SECTION("after the other's line") {
    CHECK(merger.add(kOne, "x\n", "") == "\n[1]<stderr>:x\n");
    CHECK(merger.add(kZero, "42\n", "") == "[0]<stdout>:(Pdb) 42\n");
  }
  SECTION("and a typed line ends it") {
    merger.note_echo();
    CHECK(merger.add(kZero, "42\n", "") == "[0]<stdout>:42\n");
  }
}

TEST_CASE("progress bars show at once, overwrite each other, and keep their last state") {
  LineMerger merger(100);
  CHECK(merger.add(kZero, "\r10%", "") == "[0]<stdout>:\r[0]<stdout>:10%");
  CHECK(merger.add(kOne, "\r15%", "") == "\r[1]<stderr>:\r[1]<stderr>:15%");
  CHECK(merger.add(kZero, "\r20%", "") == "\r[0]<stdout>:20%");
  CHECK(merger.add(kOne, "\n", "") == "\n[1]<stderr>:15%\n");
  CHECK(merger.add(kZero, "\n", "") == "[0]<stdout>:20%\n");
}

TEST_CASE("an announcement does not overwrite a progress bar") {
  LineMerger merger(100);
  CHECK(merger.announce("first") == "first\n");
  CHECK(merger.add(kZero, "50%\r", "") == "[0]<stdout>:50%\r");
  CHECK(merger.announce("second") == "\nsecond\n");
}

TEST_CASE("a rank's last lines are few and short, and show a progress bar as it ended") {
  LastLines tail;
  tail.add(std::string(100'000, 'x') + "\n");
  CHECK(tail.lines() == std::vector{"..." + std::string(194, 'x') + "..."});
  for (int line = 0; line < 20; ++line) tail.add(std::to_string(line) + "\r\n\n");
  tail.add("10%\r90%\rOut of ");
  tail.add("memory");
  REQUIRE(tail.lines().size() == 10);
  CHECK(tail.lines().front() == "11");
  CHECK(tail.lines().back() == "Out of memory");
}

}  // namespace
}  // namespace hvd::launcher
