# Averages a nested gradient over the ranks, in one group.

"""
    average_gradients(gradient; name="gradient", process_set)

Return the mean of the ranks' gradients, which are nests of named tuples, tuples, dictionaries,
arrays, structs, numbers and `nothing`. They are reduced as one group, and `gradient` is unchanged.

A part that only some ranks have counts as zeros on those that have `nothing` there, or lack its
key in a dictionary. A part that is `nothing` on all ranks stays `nothing`. For any other difference
in structure or size, all ranks throw a `MismatchError` that says where.

Arrays come back dense, and integers as floats, except in a struct, where they are settings and
must be equal on all ranks. A struct whose fields cannot hold the means comes back as a named tuple.
"""
function average_gradients(
    @nospecialize(gradient);
    name::AbstractString="gradient", process_set::ProcessSet=global_process_set,
)
    layout = gradient_layout(gradient, Any[], false)
    if !ranks_agree(fingerprint(layout, zero(UInt64)); name, process_set)
        layout = merge_layouts(collect(RankLayout, gather_by_rank(layout; name, process_set)))
    end
    arrays = collect_arrays!(Any[], layout, gradient)
    means = isempty(arrays) ? arrays : grouped_allreduce(arrays; op=Average, name, process_set)
    return assemble!(collect(Any, means), layout, gradient)
end

# A layout describes a gradient without its numbers. It is a tree of the next three types.

"An array to average, or a scalar if `dimensions` is `nothing`."
struct Summand
    element::Type
    dimensions::Union{Dims,Nothing}
end

"A value that is passed on as it is."
struct Constant
    value::Any
end

struct Branch
    type::Type
    dimensions::Dims  # Empty unless it is an array.
    keys::Vector{Any}
    children::Vector{Any}
end

const RankLayout = Pair{Int,Any}

function gradient_layout(@nospecialize(x), ancestors::Vector{Any}, in_struct::Bool)
    if x isa Number || (x isa AbstractArray{<:Number} && isconcretetype(eltype(x)))
        (x isa Bool || (in_struct && eltype(x) <: Integer)) && return Constant(x)
        return Summand(float(eltype(x)), x isa Number ? nothing : Base.size(x))
    end
    (is_absent(x) || is_local(x) || is_plain_value(x)) && return Constant(x)
    for ancestor in ancestors
        ancestor === x && reject("the gradient's $(typeof(x)) contains itself")
    end

    push!(ancestors, x)
    x = as_container(x)
    in_struct |= !(x isa Union{NamedTuple,Tuple,AbstractDict,Array,Ref})
    keys, children = child_keys(x), Any[]
    for key in keys
        push!(children, gradient_layout(child(x, key), ancestors, in_struct))
    end
    pop!(ancestors)
    return Branch(typeof(x), x isa Array ? Base.size(x) : (), keys, children)
end

# Any singleton counts as absent, since some packages have their own zero, such as ZeroTangent().
is_absent(@nospecialize(x)) = Base.issingletontype(typeof(x))

# Ranks compare these values. Otherwise integers that were meant to be averaged would go unnoticed.
is_setting(@nospecialize(x)) = x isa Union{Integer,AbstractArray{<:Integer}}

as_container(@nospecialize(x)) = x isa AbstractArray && !(x isa Array) ? collect(x) : x

"Branches merge only if their kinds are equal. The full type would depend on the children's types."
function branch_kind(branch::Branch)::Symbol
    branch.type <: AbstractDict && return :Dict
    return nameof(branch.type)
end

function fingerprint(@nospecialize(layout), seed::UInt64)::UInt64
    if layout isa Constant
        is_setting(layout.value) && return foldr(hash, layout.value; init=seed)
        return hash(is_absent(layout.value), seed)
    end
    layout isa Summand && return hash(layout.dimensions, hash(string(layout.element), seed))
    seed = hash(layout.dimensions, hash(branch_kind(layout), hash(length(layout.keys), seed)))
    for (key, below) in zip(layout.keys, layout.children)
        seed = fingerprint(below, hash(key, seed))
    end
    return seed
end

"Return the union of the ranks' layouts."
function merge_layouts(layouts::Vector{RankLayout}, path::String="gradient")
    present = filter(((_, layout),) -> !(layout isa Constant && is_absent(layout.value)), layouts)
    isempty(present) && return layouts[1].second
    first_rank, model = present[1]
    for (other_rank, other) in present
        describe_layout(other) == describe_layout(model) && continue
        throw(MismatchError(
            "the ranks' gradients differ: $path is $(describe_layout(model)) on rank " *
            "$first_rank, but $(describe_layout(other)) on rank $other_rank"
        ))
    end
    model isa Constant && return model
    if model isa Summand
        element = mapreduce(pair -> pair.second.element, promote_type, present)
        return Summand(element, model.dimensions)
    end

    keys = model.keys
    if model.type <: AbstractDict
        keys = sort_keys(Set{Any}(key for (_, branch) in present for key in branch.keys))
    end
    lookups = [rank => Dict{Any,Any}(zip(each.keys, each.children)) for (rank, each) in present]
    children = Any[]
    for key in keys
        below = RankLayout[rank => lookup[key] for (rank, lookup) in lookups if haskey(lookup, key)]
        push!(children, merge_layouts(below, child_path(path, model.type, key)))
    end
    return Branch(model.type, model.dimensions, keys, children)
end

"Layouts can merge if their descriptions are equal."
function describe_layout(@nospecialize(layout))::String
    if layout isa Constant
        return is_setting(layout.value) ? "the setting $(layout.value)" : "a constant"
    end
    if layout isa Summand
        return layout.dimensions === nothing ? "a number" : "an array of size $(layout.dimensions)"
    end
    layout.type <: AbstractDict && return "a dictionary"
    layout.type <: Array && return "a nested array of size $(layout.dimensions)"
    layout.type <: Tuple && return "a tuple of $(length(layout.keys))"
    return "a $(branch_kind(layout)) with the fields $(Base.join(layout.keys, ", "))"
end

function child_or_nothing(@nospecialize(x), @nospecialize(key))
    is_absent(x) && return nothing
    return x isa AbstractDict ? get(x, key, nothing) : child(x, key)
end

function collect_arrays!(arrays::Vector{Any}, @nospecialize(layout), @nospecialize(x))
    if layout isa Summand
        push!(arrays, dense_summand(layout, x))
    elseif layout isa Branch
        x = as_container(x)
        for (key, below) in zip(layout.keys, layout.children)
            collect_arrays!(arrays, below, child_or_nothing(x, key))
        end
    end
    return arrays
end

function dense_summand(summand::Summand, @nospecialize(x))
    x isa Number && return fill(convert(summand.element, x), 1)
    x isa Array{summand.element} && return x
    x isa AbstractArray && return copyto!(Array{summand.element}(undef, Base.size(x)), x)
    return zeros(summand.element, something(summand.dimensions, (1,)))
end

"Build the result, which takes its numbers from the front of `means`."
function assemble!(means::Vector{Any}, @nospecialize(layout), @nospecialize(x))
    layout isa Constant && return is_absent(x) ? layout.value : x
    if layout isa Summand
        mean = popfirst!(means)
        layout.dimensions === nothing && return mean[1]
        # Keep the array's type, which may carry metadata such as the names of a ComponentArray.
        x isa DenseArray && !(x isa Array) && return copyto!(similar(x, layout.element), mean)
        return mean
    end
    x = as_container(x)
    children = Any[]
    for (key, below) in zip(layout.keys, layout.children)
        push!(children, assemble!(means, below, child_or_nothing(x, key)))
    end
    return assemble_branch(layout, children)
end

function assemble_branch(branch::Branch, children::Vector{Any})
    type, keys = branch.type, branch.keys
    type <: Tuple && return (children...,)
    type <: Array && return reshape(map(identity, children), branch.dimensions)
    type <: AbstractDict && return Dict(zip(map(identity, keys), map(identity, children)))
    if !(type <: NamedTuple) && all(i -> children[i] isa fieldtype(type, i), eachindex(children))
        return new_struct(type, children)
    end
    type <: Ref && return Ref{Any}(children[1])
    return NamedTuple{(keys...,)}((children...,))
end
