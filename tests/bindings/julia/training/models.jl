using LinearAlgebra: Diagonal
using Random: Xoshiro

struct Dense{F,W,B}
    weight::W
    bias::B
    activation::F
    Dense(weight, bias) = new{typeof(tanh),typeof(weight),typeof(bias)}(weight, bias, tanh)
end

mutable struct Node
    const id::Int
    rate::Float64
    next::Node
    Node(id, rate) = new(id, rate)
end

function model_of(rank)
    weight = Float32[1 2 3; 4 5 6] .+ rank
    return (
        layers=(Dense(weight, [1.0, 2.0] .* rank), Dense(weight', false)),
        tied=weight,
        table=Dict("b" => [rank, 7], "a" => [[Float16(rank)], ComplexF32[rank * im]]),
        odd=Any[nothing, Diagonal([rank, 1.5]), 1:rank, big(rank), "r"^rank, [rank] .== 1],
        step=rank,
        empty=zeros(0, 2),
    )
end

@testset "a nested model gets the root's values in place, and tied arrays stay tied" begin
    own, expected = model_of(RANK), model_of(1)
    model = Horovod.broadcast_model!(own; root=1)
    @test typeof(model) == typeof(own)
    @test own.tied == expected.tied
    @test model.tied === own.tied === model.layers[1].weight === parent(model.layers[2].weight)
    @test own.layers[1].bias == [1.0, 2.0]
    @test own.table == expected.table
    @test own.odd == expected.odd
    @test (model.step, own.step) == (1, RANK)
end

@testset "a cycle of mutable structs stays a cycle" begin
    node = Node(1, RANK + 0.5)
    node.next = Node(2, -RANK)
    node.next.next = node
    @test Horovod.broadcast_model!(node; root=2) === node
    @test (node.rate, node.next.rate) == (2.5, -2.0)
    @test node.next.next === node
    test_mismatch(() -> Horovod.broadcast_model!(Node(RANK, 0.0)), "model.id is fixed at 1")
end

@testset "a view changes only its own elements, and views may overlap" begin
    flat = collect(1.0:6.0) .+ 10 * RANK
    Horovod.broadcast_model!((view(flat, 1:3), view(flat, 2:4)))
    @test flat == [1, 2, 3, 4, 5 + 10 * RANK, 6 + 10 * RANK]
end

@testset "a closure's arrays are broadcast, and generators are not" begin
    scale(factors) = x -> factors .* x
    layer, rng = Horovod.broadcast_model!((scale([RANK + 2.0]), Xoshiro(RANK)))
    @test layer(3) == [6.0]
    @test rng == Xoshiro(RANK)
end

@testset "models that differ fail on all ranks, unchanged" begin
    model = (a=[Float64(RANK)], b=(zeros(RANK == 2 ? 3 : 2),))
    test_mismatch(() -> Horovod.broadcast_model!(model), "model.b[1]", "(2,)", "rank 2", "(3,)")
    @test model.a == [RANK]
    tied = (a=model.a, b=RANK == 1 ? model.a : [0.0])
    test_mismatch(() -> Horovod.broadcast_model!(tied), "model.b is the same object as model.a")
    test_mismatch(() -> Horovod.broadcast_model!(Any[1.0 for _ in 0:RANK]), "model[2]", "no more")
end

@testset "a process set broadcasts alone" begin
    if RANK != 1
        @test Horovod.broadcast_model!(([RANK], RANK); root=2, process_set=OUTER) == ([2], 2)
    end
end

@testset "each rank keeps its own process sets" begin
    pair = Horovod.add_process_set([0, 1])
    Horovod.broadcast_model!((set=RANK == 0 ? OUTER : pair,))
    @test (Horovod.ranks(pair), Horovod.is_member(pair)) == ([0, 1], RANK < 2)
    Horovod.remove_process_set(pair)
end
