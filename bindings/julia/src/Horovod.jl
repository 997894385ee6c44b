"""
Collective operations between the ranks of a job that `horovodrun` has started.

Nothing is exported, since `size`, `broadcast` and `join` mean something else in `Base`.

```julia
import Horovod
Horovod.init()
Horovod.allreduce([1.0, 2.0]; op=+)
```
"""
module Horovod

import Libdl
import Serialization

# Declared first, so that no use of these names below can bind them to Base's.
function size end
function broadcast end
function broadcast! end
function join end

include("errors.jl")
include("library.jl")
include("structs.jl")
include("process_sets.jl")
include("buffers.jl")
include("gathered.jl")
include("calls.jl")
include("handles.jl")
include("life_cycle.jl")
include("plans.jl")
include("collectives.jl")
include("objects.jl")
include("elastic.jl")
include("precompile.jl")
include("training.jl")

end
