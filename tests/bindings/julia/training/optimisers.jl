@testset "without Optimisers.jl, the wrapper says what it needs" begin
    @test Base.get_extension(Horovod, :HorovodOptimisersExt) === nothing
    @test_throws "needs a rule of Optimisers.jl" Horovod.DistributedOptimizer(:adam)
end

push!(LOAD_PATH, joinpath(@__DIR__, "..", "stand_ins"))
import Optimisers
using Optimisers: ClipGrad, Momentum, OptimiserChain

# Least squares, in which only the first observation uses `rare`.
const INPUTS = [sin(row * column) for row in 1:2, column in 1:6]
const TARGETS = cos.(1:6)

function regression_gradient(model, picks)
    errors = INPUTS[:, picks]' * model.weight .+ model.rare .* (picks .== 1) .- TARGETS[picks]
    rare = 1 in picks ? [errors[1] / length(picks)] : nothing
    return (weight=INPUTS[:, picks] * errors / length(picks), rare, activation=nothing)
end

regression(rank) = (weight=[0.5 + rank, -1.0], rare=[2.0 - rank], activation=identity)

function fit(rule, model, picks)
    state = Optimisers.setup(rule, model)
    for step in 1:8
        step == 3 && Optimisers.adjust!(state, 0.3)
        step == 4 && Optimisers.freeze!(state.rare)
        step == 5 && Optimisers.adjust!(state; rho=0.5)
        step == 6 && Optimisers.thaw!(state)
        step == 7 && (state = Optimisers.adjust(Optimisers.adjust(state, 0.2); delta=0.1))
        update = iseven(step) ? Optimisers.update : Optimisers.update!
        state, model = update(state, model, regression_gradient(model, picks))
    end
    return [model.weight; model.rare]
end

@testset "three ranks equal one process on the combined batch" begin
    # Clipping before the average would give other numbers.
    rule = OptimiserChain(ClipGrad(0.4), Momentum(0.1, 0.9))
    model = Horovod.broadcast_model!(regression(RANK))
    found = fit(Horovod.DistributedOptimizer(rule), model, Horovod.shard(1:6))
    @test found ≈ fit(rule, regression(0), collect(1:6)) rtol = 1e-12
    @test allequal(Horovod.allgather_object(found))
end

const DESCENT = Horovod.DistributedOptimizer(Momentum(1.0, 0.0))

@testset "update leaves its arguments, and tied arrays take one step" begin
    tied = [10.0]
    model = (tied, tied)
    gradient = ([3.0 * RANK], RANK == 0 ? [6.0] : nothing)
    state = Optimisers.setup(Optimisers.adjust(DESCENT, 0.5), model)
    @test Optimisers.update(state, model, gradient)[2] == ([7.5], [7.5])
    @test (tied, state[1].state) == ([10.0], [0.0])
end

@testset "a part of the state averages too" begin
    model = (layers=([10.0], [20.0]),)
    state = Optimisers.setup(DESCENT, model)
    Optimisers.update!(state.layers[end], model.layers[end], [3.0 * RANK])
    @test model.layers == ([10.0], [17.0])
end

@testset "the optimiser's state can be broadcast" begin
    model = ([0.0],)
    state = Optimisers.setup(DESCENT, model)
    if RANK == 0
        state[1].state .= 4.0
        Optimisers.adjust!(state, 0.25)
        Optimisers.freeze!(state)
    end
    Horovod.broadcast_model!(state)
    @test (state[1].state, state[1].rule.eta, state[1].frozen) == ([4.0], 0.25, true)
end

@testset "the wrapper must be outermost" begin
    @test_throws "outermost" Optimisers.setup(OptimiserChain(ClipGrad(1.0), DESCENT), ([1.0],))
    @test_throws "already" Horovod.DistributedOptimizer(DESCENT)
end

@testset "an unknown keyword fails at once" begin
    @test_throws "proces_set" Horovod.DistributedOptimizer(Momentum(1.0, 0.0); proces_set=OUTER)
end
