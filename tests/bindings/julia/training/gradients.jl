struct Filled <: AbstractVector{Float32}
    value::Float32
    length::Int
end
Base.size(x::Filled) = (x.length,)
Base.getindex(x::Filled, ::Int) = x.value

struct Conv
    weight::Vector{Float64}
    stride::Tuple{Int,Int}
end

struct ZeroTangent end

# Ranks 0, 1 and 2 have the factors 3, 6 and 9, whose mean is 6.
function gradient_of(factor)
    twice = factor .* Float32[1 2; 3 4]
    return (
        layers=((weight=twice, bias=nothing), (weight=twice, bias=factor * 0.5)),
        lazy=(Filled(factor, 2), factor .* (1:3), twice', view(twice, 1, :)),
        nested=[[factor * 1.0im], Float64[]],
        table=Dict(:b => [Float64(factor)], :a => nothing),
        whole=[factor],
    )
end

@testset "a nested gradient is averaged, and the argument is unchanged" begin
    own = gradient_of(3 * (RANK + 1))
    mean = Horovod.average_gradients(own; name="nested")
    @test mean == gradient_of(6)
    @test own == gradient_of(3 * (RANK + 1))
    @test mean.layers[1].weight isa Matrix{Float32}
    @test mean.layers[1].weight !== mean.layers[2].weight
    @test mean.whole isa Vector{Float64}
    @test Horovod.average_gradients(nothing) === nothing
    @test Horovod.average_gradients(RANK == 0 ? 1 : 0) ≈ 1 / 3
end

@testset "a struct keeps its type and its settings" begin
    conv, cell = Horovod.average_gradients((Conv([3.0 * RANK], (2, 2)), Ref(3.0 * RANK)))
    @test conv isa Conv
    @test (conv.weight, conv.stride, cell[]) == ([3.0], (2, 2), 3.0)
    @test Horovod.average_gradients(Some(Filled(3 * RANK, 2))) == (value=[3, 3],)
end

@testset "what only some ranks have counts as zeros on the others" begin
    # The sizes are equal, so that matching by order alone would go unnoticed.
    mean = Horovod.average_gradients((
        a=RANK == 0 ? [3.0] : nothing,
        b=RANK == 1 ? [6.0] : ZeroTangent(),
        branch=RANK == 2 ? (w=([9.0], nothing), s=12.0) : nothing,
        table=Dict(RANK => [3.0], 5 => [6.0]),
        unused=nothing,
        mixed=RANK == 0 ? Float32[3] : [6.0],
    ))
    table = Dict(0 => [1.0], 1 => [1.0], 2 => [1.0], 5 => [6.0])
    branch = (w=([3.0], nothing), s=4.0)
    @test mean == (; a=[1.0], b=[2.0], branch, table, unused=nothing, mixed=[5.0])
    @test mean.mixed isa Vector{Float64}
    @test Horovod.average_gradients(RANK == 1 ? (w=[3.0],) : nothing) == (w=[1.0],)
end

@testset "gradients that differ fail on all ranks" begin
    average(gradient) = () -> Horovod.average_gradients(gradient)
    sizes = (layers=(nothing, (weight=RANK == 2 ? ones(3, 2) : ones(2, 3),)),)
    test_mismatch(average(sizes), "gradient.layers[2].weight", "(2, 3) on rank 0", "(3, 2)")
    test_mismatch(average(RANK == 1 ? (b=[1.0],) : (a=[1.0],)), "fields a", "fields b on rank 1")
    test_mismatch(average(Conv([1.0], (2, RANK))), "gradient.stride[2] is the setting 0")
    cycle = Any[]
    @test_throws "contains itself" Horovod.average_gradients(push!(cycle, cycle))
end

@testset "a process set averages alone" begin
    if RANK != 1
        gradient = (RANK == 2 ? [4.0] : nothing,)
        @test Horovod.average_gradients(gradient; process_set=OUTER) == ([2.0],)
    end
end

@testset "the keywords of allreduce do not reach the check of the structure" begin
    @test_throws MethodError Horovod.average_gradients([1.0]; op=max)
end
