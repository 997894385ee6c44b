# What data-parallel training needs, built on the collectives.

import Random

include("training/trees.jl")
include("training/models.jl")
include("training/gradients.jl")
include("training/shards.jl")

"""
    DistributedOptimizer(rule; name="gradient", process_set)

Wrap a rule of Optimisers.jl, so that `Optimisers.update` and `update!` first pass the whole
gradient through [`average_gradients`](@ref). It must be outermost: put an `OptimiserChain` inside
it. It needs Optimisers.jl to be loaded, as Flux and Lux do.
"""
function DistributedOptimizer(rule; options...)
    reject("DistributedOptimizer needs a rule of Optimisers.jl, not $(typeof(rule))")
end

# Compiles the tree traversals with the package, rather than in every rank of every job.
let gradient = (layer=(weight=zeros(Float32, 1, 1), bias=zeros(Float32, 1)), unused=(nothing,))
    layout = gradient_layout(gradient, Any[], false)
    fingerprint(layout, zero(UInt64))
    assemble!(collect_arrays!(Any[], layout, gradient), layout, gradient)
    map_model!(identity, gradient, "model", IdDict{Any,String}(), String[])
    precompile(broadcast_model!, (Any,))
    precompile(average_gradients, (Any,))
end
