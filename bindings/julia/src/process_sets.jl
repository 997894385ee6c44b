# Groups of ranks that run operations among themselves.

"Some of the job's ranks, from `add_process_set`. It lasts until its removal, or `shutdown`."
mutable struct ProcessSet
    id::Int32
    const ranks::Vector{Int}
end

"All ranks of the job, which is every operation's default."
const global_process_set = ProcessSet(0, Int[])

# The library reuses ids, so a removed set's id is replaced by NO_ID.
const NO_ID = Int32(-1)
const ADDED_SETS = Set{ProcessSet}()
const SETS_LOCK = ReentrantLock()

function id_of(set::ProcessSet)
    set.id == NO_ID && reject("$set has been removed, or is from before a shutdown")
    return set.id
end

# Sets are never copied. A copy, as in an elastic job's state, would keep its id, which might later
# identify another set.
Base.deepcopy_internal(set::ProcessSet, ::IdDict) = set

function Serialization.serialize(stream::Serialization.AbstractSerializer, set::ProcessSet)
    Serialization.serialize_type(stream, ProcessSet)
    Serialization.serialize(stream, (set.id, set.ranks))
end

function Serialization.deserialize(stream::Serialization.AbstractSerializer, ::Type{ProcessSet})
    id, members = Serialization.deserialize(stream)
    id == global_process_set.id && return global_process_set
    @lock SETS_LOCK for set in ADDED_SETS
        set.id == id && set.ranks == members && return set
    end
    return ProcessSet(NO_ID, members)
end

function Base.show(io::IO, set::ProcessSet)
    set === global_process_set && return print(io, "Horovod.global_process_set")
    print(io, "Horovod.ProcessSet(", set.ranks, ")")
end

"""
    add_process_set(ranks) -> ProcessSet

Create a process set. Every rank of the job must call this, member or not, in the same order and
with the same `ranks`.
"""
function add_process_set(ranks)
    members = Int32[c_rank(rank, "member") for rank in ranks]
    id = Ref(NO_ID)
    disable_sigint() do
        GC.@preserve members id check(@libhvd hvd_add_process_set(
            pointer(members)::Ptr{Int32}, length(members)::Csize_t, address_of(id)::Ptr{Cvoid}
        )::Int32)
        set = ProcessSet(id[], sort!(unique(members)))
        @lock SETS_LOCK push!(ADDED_SETS, set)
        return set
    end
end

"Remove a process set. Every rank of the job must call this, member or not, in the same order."
function remove_process_set(set::ProcessSet)
    disable_sigint() do
        check(@libhvd hvd_remove_process_set(id_of(set)::Int32)::Int32)
        set.id = NO_ID
        @lock SETS_LOCK delete!(ADDED_SETS, set)
    end
    return nothing
end

function forget_process_sets()
    @lock SETS_LOCK begin
        foreach(set -> set.id = NO_ID, ADDED_SETS)
        empty!(ADDED_SETS)
    end
end

# The position is -1 for a rank that is no member.
function place_in(set::ProcessSet)
    position, count = Ref(Int32(0)), Ref(Int32(0))
    GC.@preserve position count check(@libhvd hvd_get_place_in_set(
        id_of(set)::Int32, address_of(position)::Ptr{Cvoid}, address_of(count)::Ptr{Cvoid}
    )::Int32)
    return (position=Int(position[]), size=Int(count[]))
end

"Whether this rank belongs to `set`."
is_member(set::ProcessSet) = place_in(set).position >= 0

"The members of `set`, as ranks of the job, in ascending order."
function ranks(set::ProcessSet=global_process_set)
    return set === global_process_set ? collect(0:size()-1) : copy(set.ranks)
end

"""
    rank([set])

This process's number in the job, or among the members of `set`. It counts from 0.
"""
function rank(set::ProcessSet)
    position = place_in(set).position
    position < 0 && reject("rank $(rank()) is not a member of $set")
    return position
end

"""
    size([set])

The number of ranks in the job, or in `set`.
"""
size(set::ProcessSet) = place_in(set).size
