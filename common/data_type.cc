#include "common/data_type.h"

#include <array>

namespace hvd {
namespace {

struct TypeFacts {
  std::string_view name;
  std::size_t size;
};

constexpr std::array<TypeFacts, kDataTypeCount> kTypes{{
    {"bool", 1},
    {"int8", 1},
    {"uint8", 1},
    {"int16", 2},
    {"uint16", 2},
    {"int32", 4},
    {"uint32", 4},
    {"int64", 8},
    {"uint64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"complex64", 8},
    {"complex128", 16},
}};

constexpr std::array<std::string_view, kReduceOpCount> kOpNames{"Average", "Sum",     "Min",
                                                                "Max",     "Product", "Adasum"};

}  // namespace

std::size_t size_of(DataType type) { return kTypes[static_cast<std::size_t>(type)].size; }

std::string_view name_of(DataType type) { return kTypes[static_cast<std::size_t>(type)].name; }

std::string_view name_of(ReduceOp op) { return kOpNames[static_cast<std::size_t>(op)]; }

}  // namespace hvd
