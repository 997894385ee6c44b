# A rank that times Horovod.allreduce! by the method of native/time_collectives.cc.
#
# Usage: time_julia.jl <samples> allreduce:<bytes>:<calls per sample>...
import Horovod

const WARM_UP_SAMPLES = 2

# The period is a prime, so that a misplaced block shows.
value_of(rank, index) = Float32((rank + 1) * ((index - 1) % 97 + 1))

slowest(seconds) = Horovod.allreduce(seconds; op=max)

function take_sample(values, calls)
    ranks = Horovod.size()
    values .= value_of.(Horovod.rank(), eachindex(values))
    # The first lines the ranks up, and the second finds all of them awake.
    slowest(0.0)
    slowest(0.0)
    taken = @elapsed for _ in 1:calls
        Horovod.allreduce!(values; op=+)
    end
    seconds = slowest(taken)
    # Each call sums the results of the last, so one check covers them all.
    growth = Float32(ranks)^(calls - 1) * sum(1:ranks)
    is_right(index) = isfinite(values[index]) && values[index] == growth * value_of(0, index)
    all(is_right, eachindex(values)) || error("wrong result for $(sizeof(values)) bytes")
    return seconds / calls
end

function time_case(case, samples)
    fields = match(r"^allreduce:(\d+):(\d+)$", case)
    fields === nothing && error("$case is no case")
    bytes, calls = parse.(Int, fields.captures)
    values = Vector{Float32}(undef, bytes ÷ sizeof(Float32))
    seconds = [take_sample(values, calls) for _ in 1:WARM_UP_SAMPLES+samples]
    Horovod.rank() == 0 && println("result $case ", join(seconds[WARM_UP_SAMPLES+1:end], " "))
end

Horovod.init()
foreach(case -> time_case(case, parse(Int, ARGS[1])), ARGS[2:end])
