# The training layer's tests. They share one job, since Julia is slow to start.

import Horovod
using Test

Horovod.init()
const RANK = Horovod.rank()
const OUTER = Horovod.add_process_set([0, 2])

"Expect that `f` throws a MismatchError whose message has all the `parts`."
function test_mismatch(f, parts...)
    thrown = @test_throws Horovod.MismatchError f()
    for part in parts
        @test occursin(part, sprint(showerror, thrown.value))
    end
end

@testset "training" begin
    @test Horovod.size() == 3
    for file in ("models.jl", "gradients.jl", "shards.jl", "optimisers.jl")
        @testset "$file" include(file)
    end
end
