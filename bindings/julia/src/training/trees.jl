# Nested values as trees: their branches, the paths to them, and whether the ranks' trees agree.
#
# Walks are not specialised, since compiling them for each layer's type takes longer than they run.

"The keys of a container, in an order that is the same on every rank."
function child_keys(@nospecialize(x))::Vector{Any}
    x isa AbstractDict && return sort_keys(keys(x))
    x isa Union{Tuple,Array} && return Any[i for i in 1:length(x) if has_element(x, i)]
    return Any[key for key in fieldnames(typeof(x)) if isdefined(x, key)]
end

has_element(@nospecialize(x), index::Int) = x isa Tuple || isassigned(x, index)

sort_keys(@nospecialize(keys)) = sort!(collect(Any, keys); by=repr)

function child(@nospecialize(x), @nospecialize(key))
    return x isa Union{AbstractDict,Array} ? x[key] : getfield(x, key)
end

function child_path(path::String, @nospecialize(type::Type), @nospecialize(key))::String
    return type <: Union{AbstractDict,Tuple,Array} ? "$path[$(repr(key))]" : "$path.$key"
end

"Whether `x` is a handle or a part of the process, which means nothing to another rank."
function is_local(@nospecialize(x))
    x isa ProcessSet && return true
    return x isa Union{Module,Type,Task,IO,Ptr,Regex,Base.AbstractLock,Random.AbstractRNG}
end

"Make a struct without its constructors, which may take other arguments than its fields."
function new_struct(@nospecialize(type::Type), fields::Vector{Any})
    return ccall(:jl_new_structv, Any, (Any, Ptr{Any}, UInt32), type, fields, length(fields))
end

function describe_array(@nospecialize(element::Type), @nospecialize(dimensions::Dims))::String
    return "an array of $element with size $dimensions"
end

"Whether all ranks have the same `fingerprint`. All get the same answer."
function ranks_agree(fingerprint::UInt64; name::AbstractString, options...)
    highest = allreduce([fingerprint, ~fingerprint]; op=Max, name="$name.check", options...)
    return highest[1] == ~highest[2]
end

"Return `rank => x` for every rank."
function gather_by_rank(@nospecialize(x); name::AbstractString, options...)
    return allgather_object(Pair{Int,Any}(rank(), x); name="$name.layout", options...)
end
