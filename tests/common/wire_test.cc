// Tests the wire encoding, of single values and of records.
#include <bit>
#include <catch2/catch.hpp>

#include "common/data_type.h"
#include "common/wire.h"
#include "support/local_job.h"

namespace hvd::testing {
namespace {

using namespace std::string_literals;

bool is_rejected(const std::function<void()>& read) {
  return error_of(read).kind() == ErrorKind::kProtocol;
}

struct Nothing {
  bool operator==(const Nothing&) const = default;
};
struct Leaf {
  std::uint8_t small = 0;
  bool flag = false;
  std::string text;

  bool operator==(const Leaf&) const = default;
};
struct Tree {
  std::vector<std::variant<Nothing, Leaf>> children;
  std::int64_t number = 0;

  bool operator==(const Tree&) const = default;
};
auto fields_of(Leaf& leaf) { return std::tie(leaf.small, leaf.flag, leaf.text); }
auto fields_of(Tree& tree) { return std::tie(tree.children, tree.number); }

Tree sample_tree() { return {{Leaf{255, true, "a\0b"s}, Nothing{}, Leaf{}}, 1LL << 62}; }

TEST_CASE("a number takes one byte for every seven bits") {
  for (unsigned bits = 1; bits <= 64; ++bits) {
    for (const std::uint64_t value : {1ULL << (bits - 1), ~0ULL >> (64 - bits)}) {
      std::string bytes;
      WireWriter(bytes).number(value);
      REQUIRE(bytes.size() == (bits + 6) / 7);
      REQUIRE(WireReader(bytes).number() == value);
    }
  }
}

TEST_CASE("floats keep every bit, and round ones are short") {
  for (const double value : {0.0, -0.0, 0.1, -1e300, 5e-324, std::nan("7")}) {
    std::string bytes;
    WireWriter(bytes).real(value);
    CHECK(std::bit_cast<std::uint64_t>(WireReader(bytes).real()) ==
          std::bit_cast<std::uint64_t>(value));
  }
  std::string one;
  WireWriter(one).real(1.0);
  CHECK(one.size() == 3);
}

TEST_CASE("a reader takes values in order, and knows what is left") {
  std::string bytes;
  WireWriter(bytes).text("a\0b"s).number(4).text("");
  WireReader reader(bytes);
  CHECK(reader.text() == "a\0b"s);
  CHECK(reader.choice(ReduceOp::kProduct) == ReduceOp::kProduct);
  CHECK(is_rejected([&] { reader.expect_end(); }));
  CHECK(reader.text().empty());
  CHECK(reader.at_end());
}

TEST_CASE("malformed input is rejected") {
  CHECK(is_rejected([] { WireReader("").number(); }));
  CHECK(is_rejected([] { WireReader("\x80").number(); }));
  CHECK(is_rejected([] { WireReader(std::string(9, '\xff') + "\x02").number(); }));
  CHECK(is_rejected([] { WireReader(std::string(20, '\x80')).number(); }));
  CHECK(is_rejected([] { WireReader("\x80\x80\x80\x80\x08").integer(); }));
  CHECK(is_rejected([] { WireReader("\x05").choice(ReduceOp::kProduct); }));
  CHECK(is_rejected([] { WireReader("\x03xy").text(); }));
  CHECK(is_rejected([] { WireReader("\x7fxy").count(); }));
}

TEST_CASE("a record of nested vectors and variants survives its encoding") {
  CHECK((decode_record<Tree>(encode_record(sample_tree())) == sample_tree()));
}

TEST_CASE("a record that is cut short or followed by more is rejected") {
  const std::string bytes = encode_record(sample_tree());
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    REQUIRE(is_rejected([&] { decode_record<Tree>(bytes.substr(0, size)); }));
  }
  CHECK(is_rejected([&] { decode_record<Tree>(bytes + '\0'); }));
}

TEST_CASE("a field that is out of its type's range is rejected") {
  CHECK(is_rejected([] { decode_record<Leaf>("\x80\x02\0\0"s); }));
  CHECK(is_rejected([] { decode_record<Leaf>("\0\x02\0"s); }));
  CHECK(is_rejected([] { decode_record<Tree>("\x01\x02\0"s); }));
}

}  // namespace
}  // namespace hvd::testing
