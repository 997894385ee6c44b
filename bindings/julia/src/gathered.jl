# The results of allgather and alltoall, whose size only the library knows.

struct Allocation
    memory::Ptr{Cvoid}
    rows::Int64
end

# The library may call its allocator on a thread that blocks all signals. A @cfunction would make
# that a Julia thread, and the first garbage collection, which stops threads by SIGSEGV, would kill
# the process. So we use the allocator that the library provides.
const ALLOCATOR = Ref(C_NULL)
allocator() = ALLOCATOR[] == C_NULL ? look_up!(ALLOCATOR, :hvd_allocate_with_malloc) : ALLOCATOR[]

# The finalizer frees results that were never taken, as after a failure or a dropped handle.
mutable struct Gathered
    const allocations::Vector{Allocation}

    function Gathered(count::Int)
        return finalizer(free_untaken, new(fill(Allocation(C_NULL, 0), count)))
    end
end

free_untaken(gathered::Gathered) = foreach(each -> Libc.free(each.memory), gathered.allocations)

# Wraps the result for `input` as an array, without a copy.
function take_result!(gathered::Gathered, index::Int, input::AbstractArray{T}) where {T}
    (; memory, rows) = gathered.allocations[index]
    dims = (leading_dims(input)..., Int(rows))
    prod(dims) == 0 && return Array{T}(undef, dims)
    gathered.allocations[index] = Allocation(C_NULL, 0)
    result = unsafe_wrap(Array, Ptr{T}(memory), dims; own=true)
    # Julia 1.10 cannot resize a vector around foreign memory.
    return VERSION < v"1.11" && result isa Vector ? copy(result) : result
end

leading_dims(x::AbstractArray) = Base.front(Base.size(x))
leading_dims(::AbstractArray{<:Any,0}) = ()
