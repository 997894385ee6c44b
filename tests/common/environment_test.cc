// Tests the parsing of environment variables.
#include "common/environment.h"

#include <catch2/catch.hpp>
#include <cstdlib>

#include "support/local_job.h"

namespace hvd::testing {
namespace {

Environment with_value(const std::string& value) {
  return Environment(Environment::Variables{{"NAME", value}});
}

TEST_CASE("a missing, empty or blank variable is unset") {
  for (const Environment& environment : {Environment(), with_value(""), with_value(" \r")}) {
    CHECK_FALSE(environment.text("NAME"));
    CHECK_FALSE(environment.integer("NAME", 0, 1));
    CHECK_FALSE(environment.toggle("NAME"));
  }
}

TEST_CASE("readers ignore surrounding blanks, but the value keeps them") {
  const Environment environment = with_value(" 1\r");
  CHECK(environment.text("NAME") == "1");
  CHECK(environment.integer("NAME", 1, 1) == 1);
  CHECK(environment.toggle("NAME") == true);
  CHECK(environment.variables().at("NAME") == " 1\r");
}

TEST_CASE("a bad integer's error names the variable, the value and the range") {
  const std::string value = GENERATE("-6", "6", "1.5", "1 2", "0x1", "one", "99999999999999999999");
  const Error error = error_of([&] { with_value(value).integer("NAME", -5, 5); });
  CHECK(error.kind() == ErrorKind::kInvalidArgument);
  CHECK(error.what() == "NAME='" + value + "' must be a whole number from -5 to 5");
}

TEST_CASE("a toggle takes the usual words in any case, and nothing else") {
  for (const char* word : {"1", "true", "ON", "Yes"})
    CHECK(with_value(word).toggle("NAME") == true);
  for (const char* word : {"0", "False", "off", "NO"})
    CHECK(with_value(word).toggle("NAME") == false);
  CHECK_THROWS_WITH(with_value("2").toggle("NAME"),
                    Catch::Matchers::StartsWith("NAME='2' must be"));
}

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread runs.
TEST_CASE("a snapshot and the process do not change each other") {
  ::setenv("HVD_TEST_SNAPSHOT", "a=b", 1);
  Environment snapshot = Environment::current();
  ::unsetenv("HVD_TEST_SNAPSHOT");
  CHECK(snapshot.text("HVD_TEST_SNAPSHOT") == "a=b");
  snapshot.set("HVD_TEST_SNAPSHOT", "c");
  CHECK(snapshot.text("HVD_TEST_SNAPSHOT") == "c");
  CHECK_FALSE(Environment::current().text("HVD_TEST_SNAPSHOT"));
  snapshot.unset("HVD_TEST_SNAPSHOT");
  CHECK_FALSE(snapshot.text("HVD_TEST_SNAPSHOT"));
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace
}  // namespace hvd::testing
