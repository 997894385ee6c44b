# Describes an operation, and starts it.

@enum Kind ALLREDUCE ALLGATHER BROADCAST ALLTOALL REDUCESCATTER BARRIER JOIN SEND RECV

# A Call refers to all the memory that the library borrows. Keeping the Call alive keeps that alive.
Base.@kwdef struct Call
    kind::Kind
    scope::String
    name::String = ""
    process_set::Int32 = 0
    buffers::Vector{Buffer} = Buffer[]
    op::ReduceOp = Average
    prescale::Float64 = 1.0
    postscale::Float64 = 1.0
    root_or_peer::Int32 = 0
    gathered::Union{Gathered,Nothing} = nothing
    send_rows::Union{Vector{Int64},Nothing} = nothing
    received_rows::Union{Vector{Int64},Nothing} = nothing
    last_rank::Union{Vector{Int32},Nothing} = nothing
end

c_name(::Nothing) = ""
c_name(name::Union{AbstractString,Symbol}) = c_string(String(name), "name")
c_name(name) = reject("a name must be a string or a symbol, but is $(repr(name))")

# These three functions convert the keywords that operations share into fields of a Call.
function identified(; name=nothing, process_set::ProcessSet=global_process_set)
    return (name=c_name(name), process_set=id_of(process_set))
end

function reducing(; op=Average, prescale::Real=1.0, postscale::Real=1.0, name=nothing,
                  process_set::ProcessSet=global_process_set)
    factors = (prescale=Float64(prescale), postscale=Float64(postscale))
    return (; op=reduce_op(op), factors..., identified(; name, process_set)...)
end

function rooted(; root=0, name=nothing, process_set::ProcessSet=global_process_set)
    return (; root_or_peer=c_rank(root, "root"), identified(; name, process_set)...)
end

pointer_or_null(::Nothing) = C_NULL
pointer_or_null(values::Vector) = Ptr{Cvoid}(pointer(values))

function COptions(call::Call, flags::UInt32, condition::Base.AsyncCondition)
    gathered = call.gathered
    allocate = gathered === nothing ? C_NULL : allocator()
    results = gathered === nothing ? C_NULL : pointer_or_null(gathered.allocations)
    return COptions(sizeof(COptions), pointer(call.name), pointer(call.scope), flags,
                    Int32(call.op), call.prescale, call.postscale, allocate, results,
                    call.process_set, cglobal(:uv_async_send), condition.handle)
end

# Returns the request. The library notifies `condition` once the operation has finished.
function start_request(call::Call, flags::UInt32, condition::Base.AsyncCondition)
    tensors = CTensor[CTensor(buffer) for buffer in call.buffers]
    options, request = Ref(COptions(call, flags, condition)), Ref(UInt64(0))
    GC.@preserve call tensors options request begin
        check(dispatch(call, pointer_or_null(tensors), address_of(options), address_of(request)))
    end
    return request[]
end

const Address = Ptr{Cvoid}

function dispatch(call::Call, tensors::Address, options::Address, request::Address)
    kind, count, rank = call.kind, length(call.buffers), call.root_or_peer
    if kind == JOIN
        @libhvd hvd_join(pointer_or_null(call.last_rank)::Address,
                         options::Address, request::Address)::Int32
    elseif kind == BARRIER || count == 0 # Even an empty group is matched with the other ranks.
        @libhvd hvd_barrier(options::Address, request::Address)::Int32
    elseif kind == ALLREDUCE
        @libhvd hvd_allreduce(tensors::Address, count::Csize_t,
                              options::Address, request::Address)::Int32
    elseif kind == ALLGATHER
        @libhvd hvd_allgather(tensors::Address, count::Csize_t,
                              options::Address, request::Address)::Int32
    elseif kind == BROADCAST
        @libhvd hvd_broadcast(tensors::Address, count::Csize_t, rank::Int32,
                              options::Address, request::Address)::Int32
    elseif kind == ALLTOALL
        @libhvd hvd_alltoall(tensors::Address, pointer_or_null(call.send_rows)::Address,
                             pointer_or_null(call.received_rows)::Address,
                             options::Address, request::Address)::Int32
    elseif kind == REDUCESCATTER
        @libhvd hvd_reducescatter(tensors::Address, count::Csize_t,
                                  options::Address, request::Address)::Int32
    elseif kind == SEND
        @libhvd hvd_send(tensors::Address, rank::Int32, options::Address, request::Address)::Int32
    else
        @libhvd hvd_recv(tensors::Address, rank::Int32, options::Address, request::Address)::Int32
    end
end
