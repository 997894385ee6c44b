# The structs and enums of hvd.h.

struct CInitOptions
    struct_size::Csize_t
    interrupted::Ptr{Cvoid}
    context::Ptr{Cvoid}
    ranks::Ptr{Int32}
    rank_count::Csize_t
    communicator::Ptr{Cvoid}
    agreement::Ptr{UInt8}
    allgather::Ptr{Cvoid}
end

struct CLayout
    struct_size::Csize_t
    rank::Int32
    size::Int32
    local_rank::Int32
    local_size::Int32
    cross_rank::Int32
    cross_size::Int32
    is_homogeneous::Int32
end

struct CTensor
    input::Ptr{Cvoid}
    output::Ptr{Cvoid}
    shape::Ptr{Int64}
    ndim::Int32
    dtype::Int32
    device_type::Int32
    device_index::Int32
    stream::Ptr{Cvoid}
end

struct COptions
    struct_size::Csize_t
    name::Ptr{UInt8}
    scope::Ptr{UInt8}
    flags::UInt32
    op::Int32
    prescale::Float64
    postscale::Float64
    allocate::Ptr{Cvoid}
    allocator_context::Ptr{Cvoid}
    process_set::Int32
    notify::Ptr{Cvoid}
    notify_context::Ptr{Cvoid}
end

const DEVICE_CPU = Int32(0)
const WAIT_FOLLOWS = UInt32(1)

"How `allreduce` and `reducescatter` combine values. `+`, `*`, `min` and `max` work too."
@enum ReduceOp::Int32 Average = 0 Sum = 1 Adasum = 2 Min = 3 Max = 4 Product = 5

reduce_op(op::ReduceOp) = op
reduce_op(::typeof(+)) = Sum
reduce_op(::typeof(*)) = Product
reduce_op(::typeof(min)) = Min
reduce_op(::typeof(max)) = Max
reduce_op(op) = reject("op is $(repr(op)), but must be +, *, min, max, or a Horovod.ReduceOp")

for (code, T) in (0 => Bool, 1 => Int8, 2 => UInt8, 3 => Int16, 4 => UInt16, 5 => Int32,
                  6 => UInt32, 7 => Int64, 8 => UInt64, 9 => Float16, 11 => Float32,
                  12 => Float64, 13 => ComplexF32, 14 => ComplexF64)
    @eval dtype(::Type{$T}) = Int32($code)
end
if isdefined(Core, :BFloat16)
    dtype(::Type{Core.BFloat16}) = Int32(10)
end
function dtype(T::Type)
    reject("elements of type $T are not supported. Convert them to Bool, or to an integer, float \
            or complex type of a fixed size, or use broadcast_object or allgather_object")
end

function c_rank(rank, role::String)
    rank isa Integer && 0 <= rank <= typemax(Int32) && return Int32(rank)
    reject("$(repr(rank)) is an invalid $role; ranks are integers that count from 0")
end
