# Turns Julia's arrays into memory that the library can use.

const Value = Union{AbstractArray,Number}

# DenseArray and `strides` cannot decide this: a GPU array has both, but no host pointer.
is_dense(::AbstractArray) = false
is_dense(::Array) = true
is_dense(x::Union{Base.FastContiguousSubArray,Base.ReshapedArray}) = is_dense(parent(x))

function uninitialized(x::AbstractArray{T}, dims::Dims=Base.size(x)) where {T}
    dtype(T)
    return Array{T}(undef, dims)
end

dense_copy(x::AbstractArray) = copyto!(uninitialized(x), x)

# Returns `x` itself if the library can read it directly, and otherwise a dense copy.
dense(x::AbstractArray) = is_dense(x) ? x : dense_copy(x)
dense(x::Number) = fill(x)
dense(x) = reject("expected an array or a number, but got a $(typeof(x))")

# Like `dense`, but for memory that the library only writes, so nothing is copied.
dense_target(x::AbstractArray) = is_dense(x) ? x : uninitialized(x)

function copy_back!(x::AbstractArray, result::AbstractArray)
    x === result || copyto!(x, result)
    return x
end

# Unwraps the result if the input was a number.
like(::Number, result::AbstractArray) = result[]
like(::AbstractArray, result::AbstractArray) = result

# One tensor of an operation. It has no type parameters, so code that uses it compiles only once.
struct Buffer
    owners::Any
    input::Ptr{Cvoid}
    output::Ptr{Cvoid}
    bytes::Int
    shape::Vector{Int64}
    dtype::Int32
end

# Both arrays are dense. Column-major memory is row-major memory of the reversed shape.
function Buffer(input::AbstractArray{T}, output::AbstractArray{T}=input) where {T}
    code = dtype(T)
    shape = Int64[Base.size(input, dimension) for dimension in ndims(input):-1:1]
    bytes = length(input) * sizeof(T)
    return Buffer((input, output), pointer(input), pointer(output), bytes, shape, code)
end

function CTensor(buffer::Buffer)
    (; input, output, shape, dtype) = buffer
    return CTensor(input, output, pointer(shape), length(shape), dtype, DEVICE_CPU, 0, C_NULL)
end

function any_overlap(buffers::Vector{Buffer})
    reached = UInt(0)
    for (start, bytes) in sort!([(UInt(each.input), each.bytes) for each in buffers])
        bytes == 0 && continue
        start < reached && return true
        reached = start + bytes
    end
    return false
end
