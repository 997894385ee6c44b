# The operations that programs call, each in a blocking and an asynchronous form.

function perform((call, finish)::Tuple{Call,Any})
    perform(call)
    return finish()
end

for name in (:allreduce, :allreduce!, :grouped_allreduce, :grouped_allreduce!,
             :broadcast, :broadcast!, :grouped_broadcast, :grouped_broadcast!,
             :allgather, :grouped_allgather, :alltoall,
             :reducescatter, :reducescatter!, :grouped_reducescatter,
             :barrier, :join, :send, :recv!)
    plan = Symbol(:plan_, name)
    async_name = Symbol(replace(String(name), r"(!?)$" => s"_async\1"; count=1))
    summary = "Start [`$name`](@ref), and return a [`Handle`](@ref) for its result."
    @eval begin
        $name(args::Vararg{Any,N}; kw...) where {N} = perform($plan(args...; kw...))
        $async_name(args::Vararg{Any,N}; kw...) where {N} = start($plan(args...; kw...)...)
        @doc $summary $async_name
    end
end

"""
    allreduce(x; op=Average, prescale=1, postscale=1, name, process_set)

Reduce the arrays or numbers of all ranks, element by element, as `postscale * op(prescale * x)`.
The element type is preserved, so an average of integers is truncated.

Ranks match operations by `name`, in any order, and unnamed ones by their order.
"""
allreduce

"""
    allreduce!(x; ...) -> x
    allreduce!(out, x; ...) -> out

Like [`allreduce`](@ref), but overwrite `x` or `out`.
"""
allreduce!

"[`allreduce`](@ref) of a vector, tuple or named tuple of arrays and numbers, as one operation."
grouped_allreduce

"[`allreduce!`](@ref) of a vector, tuple or named tuple of arrays, as one operation."
grouped_allreduce!

"""
    broadcast(x; root=0, name, process_set)

Return a copy of the root's array or number. All ranks pass the same size and element type.
"""
broadcast

"Like [`broadcast`](@ref), but overwrite `x`."
broadcast!

"[`broadcast`](@ref) of a vector, tuple or named tuple of arrays and numbers, as one operation."
grouped_broadcast

"[`broadcast!`](@ref) of a vector, tuple or named tuple of arrays, as one operation."
grouped_broadcast!

"""
    allgather(x; name, process_set)

Concatenate the arrays of all ranks along the last dimension, whose length may differ between
them. Numbers make a vector.
"""
allgather

"[`allgather`](@ref) of a vector, tuple or named tuple of arrays and numbers, as one operation."
grouped_allgather

"""
    alltoall(x; name, process_set) -> received
    alltoall(x, splits; name, process_set) -> (received, received_splits)

Split `x` along its last dimension into equal parts, or into parts of the lengths `splits`, and send
one to each rank. The parts that arrive are concatenated in rank order.
"""
alltoall

"""
    reducescatter(x; op=Average, prescale=1, postscale=1, name, process_set)

Reduce like [`allreduce`](@ref), and return this rank's share of the last dimension. If that does
not divide evenly, the first ranks get one more.
"""
reducescatter

"""
    reducescatter!(out, x; ...) -> out

Like [`reducescatter`](@ref), but overwrite `out`.
"""
reducescatter!

"[`reducescatter`](@ref) of a vector, tuple or named tuple of arrays, as one operation."
grouped_reducescatter

"""
    barrier(; name, process_set)

Wait until every rank has called this. It does not wait for other operations.
"""
barrier

"""
    join() -> last_rank

Declare that this rank has run out of data, and wait until every rank has. Meanwhile it adds nothing
to the others' allreduces, but counts for `Average`.
"""
join

"""
    send(x, peer; name, process_set)

Send an array or a number to the rank `peer`. It does not wait for the receive.
"""
send

"""
    recv!(x, peer; name, process_set) -> x

Overwrite `x` with what `peer` has sent, which must have the same size and element type.
"""
recv!
