# A stand-in for Optimisers.jl 0.4, with its name and UUID so that it triggers the extension.
#
# It has the real package's signatures, and the habits that matter to a wrapper: a rule sees one
# array at a time and none without a gradient, tied arrays share a Leaf and add their gradients,
# and steps are lazy. Models are nests of tuples and named tuples.
module Optimisers

using Base.Broadcast: broadcasted

abstract type AbstractRule end

mutable struct Leaf
    rule::AbstractRule
    state::Any
    frozen::Bool
end

const Nest = Union{Tuple,NamedTuple}

function setup(rule::AbstractRule, model)
    known = IdDict()
    grow(x::Array{<:AbstractFloat}) = get!(() -> Leaf(rule, init(rule, x), false), known, x)
    grow(x) = x isa Nest ? map(grow, x) : ()
    return grow(model)
end

function update!(tree, model, gradient, higher...)
    sums = IdDict{Leaf,Any}()
    pending = Any[(tree, model, gradient)]
    while !isempty(pending)
        node, x, dx = pop!(pending)
        dx === nothing && continue
        if node isa Leaf
            sums[node] = (x, haskey(sums, node) ? sums[node][2] + dx : dx)
        else
            append!(pending, (node[key], x[key], dx[key]) for key in keys(node))
        end
    end
    for (leaf, (x, dx)) in sums
        leaf.frozen && continue
        leaf.state, step = apply!(leaf.rule, leaf.state, x, dx)
        x .-= step
    end
    return tree, model
end

function update(tree, model, gradient, higher...)
    return update!(deepcopy(tree), deepcopy(model), gradient, higher...)
end

leaves(tree) = tree isa Leaf ? [tree] : Leaf[leaf for node in tree for leaf in leaves(node)]

freeze!(tree) = foreach(leaf -> leaf.frozen = true, leaves(tree))
thaw!(tree) = foreach(leaf -> leaf.frozen = false, leaves(tree))

adjust!(tree, eta::Real) = foreach(leaf -> leaf.rule = adjust(leaf.rule, eta), leaves(tree))
adjust!(tree; fields...) = foreach(leaf -> leaf.rule = adjust(leaf.rule; fields...), leaves(tree))
adjust(tree, eta::Real) = (tree = deepcopy(tree); adjust!(tree, eta); tree)
adjust(tree; fields...) = (tree = deepcopy(tree); adjust!(tree; fields...); tree)
adjust(rule::AbstractRule, eta::Real) = adjust(rule; eta)

function adjust(rule::Rule; fields...) where {Rule<:AbstractRule}
    return Rule((get(fields, name, getfield(rule, name)) for name in fieldnames(Rule))...)
end

struct Momentum <: AbstractRule
    eta::Float64
    rho::Float64
end

init(::Momentum, x::AbstractArray) = zero(x)

function apply!(rule::Momentum, velocity, x, dx)
    velocity .= rule.rho .* velocity .+ rule.eta .* dx
    return velocity, velocity
end

struct ClipGrad <: AbstractRule
    delta::Float64
end

init(::ClipGrad, x::AbstractArray) = nothing
apply!(rule::ClipGrad, state, x, dx) = state, broadcasted(clamp, dx, -rule.delta, rule.delta)

struct OptimiserChain <: AbstractRule
    opts::Tuple
    OptimiserChain(opts...) = new(opts)
end

init(chain::OptimiserChain, x::AbstractArray) = Any[init(rule, x) for rule in chain.opts]

function apply!(chain::OptimiserChain, states, x, dx)
    for (at, rule) in enumerate(chain.opts)
        states[at], dx = apply!(rule, states[at], x, dx)
    end
    return states, dx
end

function adjust(chain::OptimiserChain; fields...)
    return OptimiserChain((adjust(rule; fields...) for rule in chain.opts)...)
end

end
