# Collectives on any Julia value, which is encoded with Serialization.

const HOLDS_OBJECT, HOLDS_ERROR = 0x00, 0x01

# Returns the bytes to send, and any error to throw after sending them. Throwing at once would leave
# the other ranks waiting.
function pack(@nospecialize(object))
    io = IOBuffer()
    write(io, HOLDS_OBJECT)
    try
        Serialization.serialize(io, object)
        return take!(io), nothing
    catch error
        message = "rank $(rank()) could not serialize its $(typeof(object)): " *
                  sprint(showerror, error)
        return [HOLDS_ERROR; codeunits(message)], error
    end
end

function unpack(bytes::Vector{UInt8})
    io = IOBuffer(bytes)
    read(io, UInt8) == HOLDS_OBJECT || throw(ObjectError(read(io, String)))
    return Serialization.deserialize(io)
end

"""
    broadcast_object(x=nothing; root=0, name, process_set)

Return the root's `x`: itself on the root, and a copy elsewhere. If the root cannot serialize it,
the root throws that error, and the others an `ObjectError`.
"""
function broadcast_object(@nospecialize(object=nothing); root=0, name=nothing,
                          process_set::ProcessSet=global_process_set)
    settings = rooted(; root, name, process_set)
    share!(x) = perform(plan_in_place(BROADCAST, "broadcast_object", x, settings))
    is_root = rank() == root
    bytes, error = is_root ? pack(object) : (UInt8[], nothing)
    share!(resize!(bytes, only(share!([length(bytes)]))))
    error === nothing || throw(error)
    return is_root ? object : unpack(bytes)
end

"""
    allgather_object(x; name, process_set) -> Vector

Return a copy of each rank's `x`, in rank order. A rank that cannot serialize its own throws that
error, and the others an `ObjectError`.
"""
function allgather_object(@nospecialize(object); name=nothing,
                          process_set::ProcessSet=global_process_set)
    settings = identified(; name, process_set)
    gather(x) = perform(plan_gathering("allgather_object", x, settings))
    bytes, error = pack(object)
    lengths, all_bytes = gather(length(bytes)), gather(bytes)
    error === nothing || throw(error)
    return [unpack(all_bytes[stop-count+1:stop]) for (count, stop) in zip(lengths, cumsum(lengths))]
end
