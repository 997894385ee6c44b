#include "runtime/negotiation/mismatch.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <optional>
#include <unordered_map>
#include <utility>

#include "common/printable.h"
#include "runtime/negotiation/operation.h"

namespace hvd {
namespace {

constexpr std::size_t kMaxValuesShown = 6;

struct Claim {
  Description description;
  RankTally ranks;
};

using ShowValue = std::function<std::string(const Description&)>;

// "float32 on ranks 0-2; float64 on rank 3", or nothing if all have the same value.
std::optional<std::string> contrast(const std::vector<Claim>& claims, const ShowValue& show) {
  std::vector<std::string> values;
  std::unordered_map<std::string, RankTally> holders;
  for (const Claim& claim : claims) {
    const auto [entry, is_new] = holders.try_emplace(show(claim.description));
    entry->second.add(claim.ranks);
    if (is_new) values.push_back(entry->first);
  }
  if (values.size() == 1) return std::nullopt;
  const std::size_t hidden = values.size() - std::min(values.size(), kMaxValuesShown);
  values.resize(values.size() - hidden);
  for (std::string& value : values) value += " on " + holders[value].describe();
  if (hidden > 0) values.push_back(fmt::format("and {} more", hidden));
  return fmt::format("{}", fmt::join(values, "; "));
}

std::string show_shape(const Description& description, std::size_t tensor) {
  std::vector<std::string> extents;
  for (const std::int64_t extent : description.tensors[tensor].shape) {
    const bool is_free = extents.empty() && has_free_rows(description.kind);
    extents.push_back(is_free ? "*" : std::to_string(extent));
  }
  return extents.empty() ? "a rank-zero tensor" : fmt::format("[{}]", fmt::join(extents, ", "));
}

class Explanation {
 public:
  Explanation(std::vector<Claim> claims, std::string label)
      : claims_(std::move(claims)), label_(std::move(label)) {}

  const Description& first() const { return claims_.front().description; }
  const std::string& text() const { return text_; }

  // If the ranks differ in the field that `show` formats, sets the text and returns true.
  bool finds(std::string_view what, const ShowValue& show, std::string_view part = "") {
    const auto values = contrast(claims_, show);
    if (values) text_ = fmt::format("Mismatched {} for {}{}: {}", what, part, label_, *values);
    return values.has_value();
  }

 private:
  std::vector<Claim> claims_;
  std::string label_;
  std::string text_;
};

bool finds_in_tensors(Explanation& explanation) {
  if (explanation.finds("numbers of tensors",
                        [](const Description& d) { return std::to_string(d.tensors.size()); })) {
    return true;
  }
  const std::size_t count = explanation.first().tensors.size();
  const std::string shapes = fmt::format("{} tensor shapes", name_of(explanation.first().kind));
  for (std::size_t index = 0; index < count; ++index) {
    const std::string part = count == 1 ? "" : fmt::format("tensor {} of {} in ", index + 1, count);
    const auto type = [&](const Description& d) {
      return std::string(name_of(d.tensors[index].type));
    };
    const auto shape = [&](const Description& d) { return show_shape(d, index); };
    if (explanation.finds("data types", type, part) || explanation.finds(shapes, shape, part)) {
      return true;
    }
  }
  return false;
}

void find_first_difference(Explanation& explanation) {
  const auto kind = [](const Description& d) { return std::string(name_of(d.kind)); };
  const auto scope = [](const Description& d) { return fmt::format("'{}'", printable(d.scope)); };
  const auto op = [](const Description& d) { return std::string(name_of(d.op)); };
  const auto factors = [](const Description& d) {
    return fmt::format("{} and {}", d.prescale, d.postscale);
  };
  const auto device = [](const Description& d) { return std::string(d.is_on_gpu ? "GPU" : "CPU"); };
  const auto root = [](const Description& d) { return fmt::format("root {}", d.root); };
  if (explanation.finds("operations", kind) || explanation.finds("scopes", scope) ||
      explanation.finds("arguments", [](const Description& d) { return d.terms; }) ||
      explanation.finds("CPU/GPU device selection", device) || finds_in_tensors(explanation) ||
      explanation.finds("reduction operation", op) ||
      explanation.finds("prescale and/or postscale factors", factors)) {
    return;
  }
  explanation.finds("BROADCAST root ranks", root);
}

}  // namespace

std::string explain_mismatch(std::vector<Variant> variants, std::uint64_t sequence) {
  std::sort(variants.begin(), variants.end(),
            [](const Variant& a, const Variant& b) { return a.ranks.lowest() < b.ranks.lowest(); });
  std::vector<Claim> claims;
  claims.reserve(variants.size());
  for (Variant& variant : variants) {
    claims.push_back({decode_description(variant.description), std::move(variant.ranks)});
  }
  Description common = claims.front().description;
  for (const Claim& claim : claims) {
    if (claim.description.scope != common.scope) common.scope.clear();
  }
  Explanation explanation(std::move(claims), label_of(common, sequence));
  find_first_difference(explanation);
  return explanation.text() + ". No rank ran it" +
         (sequence == 0 ? "" : "; unnamed operations match by their order on each rank");
}

}  // namespace hvd
