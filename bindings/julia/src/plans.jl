# What the blocking and the asynchronous form of an operation share. Each plan is a Call, and a
# function that makes the result afterwards. The scopes are those of horovod.torch.

const Group = Union{Tuple,NamedTuple,AbstractVector}

function plan_copying(kind::Kind, scope::String, x::Value, settings)
    input = dense(x)
    output = uninitialized(input)
    call = Call(; kind, scope, buffers=[Buffer(input, output)], settings...)
    return call, () -> like(x, output)
end

function plan_in_place(kind::Kind, scope::String, x::AbstractArray, settings)
    staged = dense(x)
    call = Call(; kind, scope, buffers=[Buffer(staged)], settings...)
    return call, () -> copy_back!(x, staged)
end

function plan_into(kind::Kind, scope::String, out::AbstractArray, x::AbstractArray, dims, settings)
    if eltype(out) != eltype(x) || Base.size(out) != dims
        reject("the output is a $(summary(out)), but the result has size $dims and elements of \
                type $(eltype(x))")
    end
    input, output = dense(x), dense_target(out)
    call = Call(; kind, scope, buffers=[Buffer(input, output)], settings...)
    return call, () -> copy_back!(out, output)
end

# Groups are handled as Vector{Any}, so that a model's mix of types compiles nothing new.
members_of(@nospecialize(group)) = Any[each for each in group]

regroup(::Tuple, results::Vector{Any}) = Tuple(results)
regroup(::NamedTuple{names}, results::Vector{Any}) where {names} = NamedTuple{names}(Tuple(results))
regroup(::AbstractVector, results::Vector{Any}) = map(identity, results)

function plan_group_copying(kind::Kind, scope::String, group::Group, make_output, settings)
    members = members_of(group)
    inputs = Any[dense(each) for each in members]
    outputs = Any[make_output(input) for input in inputs]
    buffers = Buffer[Buffer(input, output) for (input, output) in zip(inputs, outputs)]
    finish() = regroup(group, Any[like(each, output) for (each, output) in zip(members, outputs)])
    return Call(; kind, scope, buffers, settings...), finish
end

function stage_in_place(members::Vector{Any})
    for each in members
        each isa AbstractArray || reject("a group in place takes arrays, not a $(typeof(each))")
    end
    staged = Any[dense(each) for each in members]
    buffers = Buffer[Buffer(each) for each in staged]
    any_overlap(buffers) || return staged, buffers
    # Overlapping arrays, such as tied weights, would be reduced twice, so they are copied.
    copies = Any[dense_copy(each) for each in members]
    return copies, Buffer[Buffer(each) for each in copies]
end

function plan_group_in_place(kind::Kind, scope::String, group::Group, settings)
    members = members_of(group)
    staged, buffers = stage_in_place(members)
    finish() = (foreach(copy_back!, members, staged); group)
    return Call(; kind, scope, buffers, settings...), finish
end

plan_allreduce(x::Value; kw...) = plan_copying(ALLREDUCE, "allreduce", x, reducing(; kw...))

function plan_allreduce!(x::AbstractArray; kw...)
    return plan_in_place(ALLREDUCE, "allreduce", x, reducing(; kw...))
end

function plan_allreduce!(out::AbstractArray, x::AbstractArray; kw...)
    return plan_into(ALLREDUCE, "allreduce", out, x, Base.size(x), reducing(; kw...))
end

function plan_grouped_allreduce(group::Group; kw...)
    settings = reducing(; kw...)
    return plan_group_copying(ALLREDUCE, "grouped_allreduce", group, uninitialized, settings)
end

function plan_grouped_allreduce!(group::Group; kw...)
    return plan_group_in_place(ALLREDUCE, "grouped_allreduce", group, reducing(; kw...))
end

plan_broadcast(x::Value; kw...) = plan_copying(BROADCAST, "broadcast", x, rooted(; kw...))

function plan_broadcast!(x::AbstractArray; kw...)
    return plan_in_place(BROADCAST, "broadcast", x, rooted(; kw...))
end

function plan_grouped_broadcast(group::Group; kw...)
    return plan_group_copying(BROADCAST, "grouped_broadcast", group, uninitialized, rooted(; kw...))
end

function plan_grouped_broadcast!(group::Group; kw...)
    return plan_group_in_place(BROADCAST, "grouped_broadcast", group, rooted(; kw...))
end

# The library cannot gather a scalar, so a scalar becomes a vector.
gatherable(x) = (input = dense(x); ndims(input) == 0 ? vec(input) : input)

function plan_gathering(scope::String, x::Value, settings)
    input, gathered = gatherable(x), Gathered(1)
    call = Call(; kind=ALLGATHER, scope, buffers=[Buffer(input)], gathered, settings...)
    return call, () -> take_result!(gathered, 1, input)
end

plan_allgather(x::Value; kw...) = plan_gathering("allgather", x, identified(; kw...))

function plan_grouped_allgather(group::Group; kw...)
    inputs = Any[gatherable(each) for each in members_of(group)]
    buffers, gathered = Buffer[Buffer(input) for input in inputs], Gathered(length(inputs))
    settings = identified(; kw...)
    call = Call(; kind=ALLGATHER, scope="grouped_allgather", buffers, gathered, settings...)
    results() = Any[take_result!(gathered, index, input) for (index, input) in enumerate(inputs)]
    return call, () -> regroup(group, results())
end

function plan_exchange(x::AbstractArray, send_rows, received_rows, settings)
    input, gathered = dense(x), Gathered(1)
    call = Call(; kind=ALLTOALL, scope="alltoall", buffers=[Buffer(input)], gathered, send_rows,
                received_rows, settings...)
    return call, () -> take_result!(gathered, 1, input)
end

plan_alltoall(x::AbstractArray; kw...) = plan_exchange(x, nothing, nothing, identified(; kw...))

function plan_alltoall(x::AbstractArray, splits; process_set::ProcessSet=global_process_set, kw...)
    count = size(process_set)
    if length(splits) != count || !all(split -> split isa Integer, splits)
        reject("the splits are $splits, but must be one integer for each of the $count ranks")
    end
    sent, received = vec(Int64[split for split in splits]), zeros(Int64, count)
    call, result = plan_exchange(x, sent, received, identified(; process_set, kw...))
    return call, () -> (result(), received)
end

function dims_of_share(x::AbstractArray, set::ProcessSet)
    ndims(x) == 0 && reject("reducescatter divides the last dimension, and a scalar has none")
    each, spare = divrem(Base.size(x, ndims(x)), size(set))
    return (leading_dims(x)..., each + (rank(set) < spare))
end

function plan_reducescatter(x::AbstractArray; process_set::ProcessSet=global_process_set, kw...)
    out = uninitialized(x, dims_of_share(x, process_set))
    return plan_reducescatter!(out, x; process_set, kw...)
end

function plan_reducescatter!(out::AbstractArray, x::AbstractArray;
                             process_set::ProcessSet=global_process_set, kw...)
    dims, settings = dims_of_share(x, process_set), reducing(; process_set, kw...)
    return plan_into(REDUCESCATTER, "reducescatter", out, x, dims, settings)
end

function plan_grouped_reducescatter(group::Group; process_set::ProcessSet=global_process_set, kw...)
    share(x) = uninitialized(x, dims_of_share(x, process_set))
    settings = reducing(; process_set, kw...)
    return plan_group_copying(REDUCESCATTER, "grouped_reducescatter", group, share, settings)
end

function plan_barrier(; kw...)
    return Call(; kind=BARRIER, scope="barrier", identified(; kw...)...), Returns(nothing)
end

function plan_join()
    last_rank = Int32[0]
    return Call(; kind=JOIN, scope="join", last_rank), () -> Int(last_rank[1])
end

function pairwise(kind::Kind, x::AbstractArray, peer; kw...)
    return Call(; kind, scope="message", buffers=[Buffer(x)], root_or_peer=c_rank(peer, "peer"),
                identified(; kw...)...)
end

plan_send(x::Value, peer; kw...) = pairwise(SEND, dense(x), peer; kw...), Returns(nothing)

function plan_recv!(x::AbstractArray, peer; kw...)
    staged = dense_target(x)
    return pairwise(RECV, staged, peer; kw...), () -> copy_back!(x, staged)
end
