# The results of allgather and alltoall, whose size only the library knows.

struct Allocation
    memory::Ptr{Cvoid}
    rows::Int64
end

# The library may call its allocator on a thread that blocks all signals. A @cfunction would make
# that a Julia thread, and the first garbage collection, which stops threads by SIGSEGV, would kill
# the process. So this is machine code that knows nothing of Julia. In C it reads:
#
#   void* allocate(Allocation* results, size_t index, int64_t* shape, int32_t ndim, size_t bytes) {
#     results[index].rows = shape[0];
#     return results[index].memory = malloc(bytes);
#   }
const ALLOCATOR_CODE = """
    declare i8* @malloc(i64)

    define internal i8* @hvd_julia_allocate(
        {i8*, i64}* %results, i64 %index, i64* %shape, i32 %ndim, i64 %bytes) {
      %memory_field = getelementptr {i8*, i64}, {i8*, i64}* %results, i64 %index, i32 0
      %rows_field = getelementptr {i8*, i64}, {i8*, i64}* %results, i64 %index, i32 1
      %rows = load i64, i64* %shape
      store i64 %rows, i64* %rows_field
      %memory = call i8* @malloc(i64 %bytes)
      store i8* %memory, i8** %memory_field
      ret i8* %memory
    }

    define i64 @address() {
      ret i64 ptrtoint (i8* ({i8*, i64}*, i64, i64*, i32, i64)* @hvd_julia_allocate to i64)
    }
    """

@eval @noinline function allocator()
    return Ptr{Cvoid}(Base.llvmcall($((ALLOCATOR_CODE, "address")), UInt64, Tuple{}))
end

# Frees what nobody has taken, as after a failure or when a handle was dropped.
mutable struct Gathered
    const allocations::Vector{Allocation}

    function Gathered(count::Int)
        return finalizer(free_untaken, new(fill(Allocation(C_NULL, 0), count)))
    end
end

free_untaken(gathered::Gathered) = foreach(each -> Libc.free(each.memory), gathered.allocations)

# The result for `input` becomes an array, without a copy.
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
