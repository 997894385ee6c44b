# Gives every rank the root's model, or optimiser state.

"""
    model = broadcast_model!(model; root=0, name="model", process_set)

Give `model` the values that it has on rank `root`. It is any nest of structs, tuples, named
tuples, dictionaries and arrays, such as a network or an optimiser's state.

Arrays, dictionaries and mutable structs change in place, so shared ones stay shared. Scalars in
immutable containers get the root's values only in the returned model. Each rank keeps its own
random number generators.

If the ranks' models differ in structure, types or sizes, all ranks throw a `MismatchError` that
says where, and no model changes. The same happens if a scalar in a `const` field differs.
"""
function broadcast_model!(
    @nospecialize(model); root::Integer=0, name::AbstractString="model", options...
)
    arrays, values, layout = Any[], Any[], String[]
    map_model!(model, "model", IdDict{Any,String}(), layout) do leaf
        # Broadcast copies, since views and reshaped arrays may overlap.
        is_tensor(leaf) ? push!(arrays, Array(leaf)) : push!(values, leaf)
        return leaf
    end
    check_same_layout(layout; name, options...)

    isempty(arrays) || grouped_broadcast!(arrays; root, name, options...)
    values = copy(broadcast_object(values; root, name="$name.values", options...))
    return map_model!(model, "model", IdDict{Any,String}(), String[]) do leaf
        is_tensor(leaf) && return copyto!(leaf, popfirst!(arrays))
        return popfirst!(values)
    end
end

const TensorElement = Union{
    Bool,Int8,UInt8,Int16,UInt16,Int32,UInt32,Int64,UInt64,
    Float16,Float32,Float64,ComplexF32,ComplexF64,
}

# Other arrays, such as an Adjoint, are walked as the structs that they are.
is_tensor(@nospecialize(x)) = x isa StridedArray{<:TensorElement} && isconcretetype(eltype(x))

function is_plain_value(@nospecialize(x))
    x isa Union{Number,AbstractString,Symbol,AbstractSet,AbstractRange} && return true
    return isprimitivetype(typeof(x))
end

"""
Replace each leaf by `f(leaf)`, in place where possible, and describe each in `layout`. With
`is_fixed`, the parent of `x` cannot replace it, so its scalars must already be equal on all ranks.
"""
function map_model!(
    @nospecialize(f), @nospecialize(x), path::String, seen::IdDict{Any,String},
    layout::Vector{String}, is_fixed::Bool=false,
)
    is_local(x) && return x
    if is_plain_value(x)
        push!(layout, is_fixed ? "$path is fixed at $(repr(x))" : "$path is of type $(typeof(x))")
        return is_fixed ? x : f(x)
    end
    if ismutable(x)
        if haskey(seen, x)
            push!(layout, "$path is the same object as $(seen[x])")
            return x
        end
        seen[x] = path
    end
    if is_tensor(x)
        push!(layout, "$path is $(describe_array(eltype(x), Base.size(x)))")
        return f(x)
    end
    x === nothing && push!(layout, "$path is nothing")

    keys = child_keys(x)
    children = Any[]
    for key in keys
        below, fixed = child_path(path, typeof(x), key), is_child_fixed(x, key, is_fixed)
        push!(children, map_model!(f, child(x, key), below, seen, layout, fixed))
    end
    return replace_children!(x, keys, children)
end

function is_child_fixed(@nospecialize(x), @nospecialize(key), is_fixed::Bool)::Bool
    x isa Union{AbstractDict,Array} && return !ismutable(x)
    return ismutable(x) ? isconst(typeof(x), key) : is_fixed
end

function replace_children!(@nospecialize(x), keys::Vector{Any}, children::Vector{Any})
    needs_copy = false
    for (key, value) in zip(keys, children)
        value === child(x, key) && continue
        if x isa Union{AbstractDict,Array}
            x[key] = value
        elseif !ismutable(x)
            needs_copy = true
        else
            order = Base.isfieldatomic(typeof(x), key) ? :monotonic : :not_atomic
            setfield!(x, key, value, order)
        end
    end
    return needs_copy ? new_struct(typeof(x), children) : x
end

function check_same_layout(layout::Vector{String}; options...)
    ranks_agree(foldr(hash, layout; init=zero(UInt64)); options...) && return
    layouts = gather_by_rank(layout; options...)
    first_rank, expected = layouts[1]
    for (other_rank, found) in layouts, line in 1:max(length(expected), length(found))
        here, there = get(expected, line, "there is no more"), get(found, line, "there is no more")
        here == there && continue
        throw(MismatchError(
            "the ranks' models differ: on rank $first_rank $here, but on rank $other_rank $there"
        ))
    end
end
