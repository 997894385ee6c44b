# Horovod.DistributedOptimizer, for the rules of Optimisers.jl.
#
# It wraps the state as a whole, rather than the rule in each leaf. A rule sees one array at a time,
# and none whose gradient is `nothing`: it could not fuse, and ranks that skipped different arrays
# would wait for ever, or average unrelated ones.
module HorovodOptimisersExt

import Horovod
import Optimisers

struct DistributedRule{Rule<:Optimisers.AbstractRule} <: Optimisers.AbstractRule
    rule::Rule
    options::NamedTuple
end

"The state that the inner rule would have, or a part of it."
struct DistributedState{Tree}
    tree::Tree
    options::NamedTuple
end

inner(state::DistributedState) = getfield(state, :tree)
options(state::DistributedState) = getfield(state, :options)
with_tree(state::DistributedState, tree) = DistributedState(tree, options(state))

function Horovod.DistributedOptimizer(
    rule::Optimisers.AbstractRule;
    name::AbstractString="gradient", process_set::Horovod.ProcessSet=Horovod.global_process_set,
)
    rule isa DistributedRule && Horovod.reject("the rule is a DistributedOptimizer already")
    return DistributedRule(rule, (; name, process_set))
end

function Optimisers.setup(rule::DistributedRule, model)
    return DistributedState(Optimisers.setup(rule.rule, model), rule.options)
end

# This is called only if another rule wraps this one.
function Optimisers.init(::DistributedRule, ::AbstractArray)
    Horovod.reject(
        "DistributedOptimizer must be the outermost rule, " *
        "as in DistributedOptimizer(OptimiserChain(ClipGrad(), Adam()))"
    )
end

for update in (:update, :update!)
    @eval function Optimisers.$update(state::DistributedState, model, gradient, higher...)
        gradients = isempty(higher) ? gradient : (gradient, higher...)
        means = Horovod.average_gradients(gradients; options(state)...)
        means = isempty(higher) ? (means,) : means
        tree, model = Optimisers.$update(inner(state), model, means...)
        return with_tree(state, tree), model
    end
end

Optimisers.freeze!(state::DistributedState) = Optimisers.freeze!(inner(state))
Optimisers.thaw!(state::DistributedState) = Optimisers.thaw!(inner(state))

Optimisers.adjust!(state::DistributedState, eta::Real) = Optimisers.adjust!(inner(state), eta)
Optimisers.adjust!(state::DistributedState; fields...) = Optimisers.adjust!(inner(state); fields...)

function Optimisers.adjust(state::DistributedState, eta::Real)
    return with_tree(state, Optimisers.adjust(inner(state), eta))
end

function Optimisers.adjust(state::DistributedState; fields...)
    return with_tree(state, Optimisers.adjust(inner(state); fields...))
end

function Optimisers.adjust(rule::DistributedRule, eta::Real)
    return DistributedRule(Optimisers.adjust(rule.rule, eta), rule.options)
end

function Optimisers.adjust(rule::DistributedRule; fields...)
    return DistributedRule(Optimisers.adjust(rule.rule; fields...), rule.options)
end

# Parts stay wrapped, so that updating one layer alone averages too.
function Base.getproperty(state::DistributedState, key::Symbol)
    part = getproperty(inner(state), key)
    return inner(state) isa Optimisers.Leaf ? part : with_tree(state, part)
end

Base.propertynames(state::DistributedState) = propertynames(inner(state))
Base.getindex(state::DistributedState, keys...) = with_tree(state, inner(state)[keys...])
Base.firstindex(state::DistributedState) = firstindex(inner(state))
Base.lastindex(state::DistributedState) = lastindex(inner(state))

Base.show(io::IO, rule::DistributedRule) = print(io, "DistributedOptimizer(", rule.rule, ")")
Base.show(io::IO, state::DistributedState) = print(io, "DistributedState(", inner(state), ")")

end
