// The ops' types, attributes, arguments and shapes.
//
// Saved graphs refer to these names, those of Horovod too. So none may change, and a new attribute
// needs a default.
#pragma once

namespace hvd::tf {

void register_definitions();

}  // namespace hvd::tf
