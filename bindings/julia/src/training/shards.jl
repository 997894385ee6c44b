# Splits a data set among the ranks.

"""
    shard(data; shuffle=false, seed=0, epoch=0, remainder=:pad, process_set)

Return a copy of this rank's share of `data`, an array whose last dimension counts the observations,
or a tuple or named tuple of such. `shard(1:n)` gives indices. It does not communicate, so all ranks
must pass the same number of observations and the same options.

With `shuffle`, `seed` and `epoch` determine the order. Observations are assigned round-robin, so
the ranks' `k`th batches together equal the `k`th batch of a single process whose batches are
`size()` times as large.

If the observations do not divide evenly among the ranks, `remainder=:pad` repeats the first ones
and `:drop` leaves out the last, so that all ranks take equally many steps. `:keep` gives each
observation to exactly one rank, which suits evaluation.
"""
function shard(
    data; shuffle::Bool=false, seed::Integer=0, epoch::Integer=0, remainder::Symbol=:pad,
    process_set::ProcessSet=global_process_set,
)
    place, members = rank(process_set), size(process_set)
    count = observation_count(data)
    order = shuffle ? shuffled_order(count, seed, epoch) : collect(1:count)
    dealt = dealt_count(count, members, remainder)
    return observations(data, [order[mod1(turn, count)] for turn in (place + 1):members:dealt])
end

# Sorts by the outputs of SplitMix64. Random's own streams change between versions of Julia.
function shuffled_order(count::Int, seed::Integer, epoch::Integer)
    state = split_mix(split_mix(seed % UInt64, 1) + epoch % UInt64, 1)
    return sortperm([split_mix(state, step) for step in 1:count])
end

function split_mix(state::UInt64, step::Int)
    bits = state + step % UInt64 * 0x9e3779b97f4a7c15
    bits = xor(bits, bits >> 30) * 0xbf58476d1ce4e5b9
    bits = xor(bits, bits >> 27) * 0x94d049bb133111eb
    return xor(bits, bits >> 31)
end

function dealt_count(count::Int, ranks::Int, remainder::Symbol)
    remainder === :pad && return cld(count, ranks) * ranks
    remainder === :drop && return fld(count, ranks) * ranks
    remainder === :keep && return count
    reject("remainder must be :pad, :drop or :keep, not $(repr(remainder))")
end

function observation_count(data)
    data isa AbstractArray && ndims(data) > 0 && return Base.size(data, ndims(data))
    if !(data isa Union{Tuple,NamedTuple}) || isempty(data)
        reject("shard needs an array or a tuple of arrays, not $(typeof(data))")
    end
    counts = map(observation_count, values(data))
    allequal(counts) && return counts[1]
    reject("the arrays' last dimensions must be equal, but are $counts")
end

observations(data::Union{Tuple,NamedTuple}, picks) = map(part -> observations(part, picks), data)

function observations(data::AbstractArray{<:Any,N}, picks) where {N}
    return data[ntuple(_ -> :, N - 1)..., picks .+ (firstindex(data, N) - 1)]
end
