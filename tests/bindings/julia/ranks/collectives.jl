# Every rank can compute every rank's input, and so the right result, in plain Julia.
import Horovod
using Horovod: InvalidArgumentError, MismatchError
using Test

@test !Horovod.is_initialized()
@test_throws Horovod.NotInitializedError Horovod.rank()
@test_throws Horovod.NotInitializedError Horovod.allreduce([1.0])
Horovod.init()

const me, ranks = Horovod.rank(), 0:Horovod.size()-1
const n = length(ranks)

input(rank, dims...; T=Float64) = T[rank + index % 5 + 1 for index in LinearIndices(dims)]
own(dims...; kw...) = input(me, dims...; kw...)
of_all(dims...; kw...) = [input(rank, dims...; kw...) for rank in ranks]
total(dims...; kw...) = sum(of_all(dims...; kw...))
same(a, b) = typeof(a) == typeof(b) && a == b

# Like a GPU's array, it is dense and has a pointer that the host must not follow.
struct Remote <: DenseVector{Float64}
    values::Vector{Float64}
end
Base.size(x::Remote) = size(x.values)
Base.getindex(x::Remote, index::Int) = x.values[index]
Base.setindex!(x::Remote, value, index::Int) = x.values[index] = value
Base.unsafe_convert(::Type{Ptr{Float64}}, ::Remote) = Ptr{Float64}(8)

struct Unserializable end
Horovod.Serialization.serialize(::Horovod.Serialization.AbstractSerializer, ::Unserializable) =
    error("it stays here")

@testset "collectives" begin
    @testset "the layout is the launcher's" begin
        for f in (:rank, :size, :local_rank, :local_size, :cross_rank, :cross_size)
            @test getfield(Horovod, f)() === parse(Int, ENV["HOROVOD_" * uppercase(String(f))])
        end
        @test Horovod.is_homogeneous()
        @test Horovod.version() >= v"0.28.1"
        @test Horovod.host_updates() == (removed=false, added=false)
    end

    @testset "allreduce of $T" for T in (Int8, UInt8, Int16, UInt16, Int32, UInt32, Int64, UInt64,
                                         Float16, Float32, Float64, ComplexF32, ComplexF64)
        # A product distinguishes floats and complex numbers from integers, and a maximum
        # distinguishes signed from unsigned.
        @test same(Horovod.allreduce(own(7; T); op=*), reduce(.*, of_all(7; T)))
        if T <: Integer
            values = [rank % 2 == 0 ? typemin(T) : typemax(T) for rank in ranks]
            @test Horovod.allreduce(values[me+1]; op=max) === typemax(T)
        end
    end

    isdefined(Core, :BFloat16) && @testset "allreduce of BFloat16" begin
        bits(x) = UInt16(reinterpret(UInt32, Float32(x)) >> 16)
        result = Horovod.allreduce(reinterpret(Core.BFloat16, [bits(3)]); op=+)
        @test reinterpret(UInt16, result) == [bits(3n)]
    end

    @testset "allreduce" begin
        x = own(3, 4)
        @test Horovod.allreduce(x) ≈ total(3, 4) / n
        @test Horovod.allreduce(x; op=min) == input(0, 3, 4)
        @test Horovod.allreduce(x; op=Horovod.Max) == input(n - 1, 3, 4)
        @test Horovod.allreduce(x; op=+, prescale=0.5, postscale=4) == 2 * total(3, 4)
        out = similar(x)
        @test Horovod.allreduce!(out, x; op=+) === out == total(3, 4)
        @test x == own(3, 4)
        @test Horovod.allreduce!(x; op=+, name=:x) === x == total(3, 4)
        @test Horovod.allreduce(Float32(me); op=+) === Float32(sum(ranks))
        @test Horovod.allreduce(me == 1; op=max) === true
        @test same(Horovod.allreduce(zeros(2, 0)), zeros(2, 0))
        @test same(Horovod.allreduce(fill(1.0)), fill(1.0))
    end

    @testset "arrays that are not dense" begin
        for part in (x -> view(x, 2, :), x -> view(x, :, 2:3), x -> view(x, 12:-2:1), adjoint,
                     x -> reshape(view(x, 1:2, :), 8))
            x, expected = own(3, 4), own(3, 4)
            copyto!(part(expected), collect(part(total(3, 4))))
            Horovod.allreduce!(part(x); op=+)
            @test x == expected
        end
        @test Horovod.allreduce(1:3; op=+) == n * (1:3)
        @test Horovod.allreduce!(BitVector([me == 0, false]); op=max) == [true, false]
        @test Horovod.allreduce!(Remote(own(4)); op=+).values == total(4)
        @test Horovod.allreduce(view(Remote(own(4)), 1:2); op=+) == total(2)
        @test Horovod.allreduce!(zeros(4, 3)', own(3, 4); op=+) == total(3, 4)
    end

    @testset "groups" begin
        group = (own(2, 3), own(4; T=Int32), own(2, 2)')
        expected = (total(2, 3), total(4; T=Int32), total(2, 2)')
        @test Horovod.grouped_allreduce(group; op=+) == expected
        @test Horovod.grouped_broadcast(group; root=1)[3] == input(1, 2, 2)'
        @test Horovod.grouped_allreduce!(group; op=+) === group == expected
        @test Horovod.grouped_allreduce((loss=1.5, seen=me); op=+) === (loss=1.5n, seen=sum(ranks))
        @test Horovod.grouped_broadcast!([own(2), own(3)]; root=1) == [input(1, 2), input(1, 3)]
        @test Horovod.grouped_allgather(Any[me, own(2, 1)]) == [ranks, hcat(of_all(2, 1)...)]
        @test Horovod.grouped_reducescatter((own(n),); op=+) == ([total(n)[me+1]],)
        @test Horovod.grouped_allreduce!(()) === ()
        tied = own(6)
        Horovod.grouped_allreduce!((tied, tied, view(tied, 2:3)); op=+)
        @test tied == total(6)
    end

    @testset "broadcast" begin
        @test Horovod.broadcast(own(2, 3)) == input(0, 2, 3)
        @test Horovod.broadcast(me; root=1) === 1
        @test Horovod.broadcast!(own(2, 3)'; root=1) == input(1, 2, 3)'
    end

    @testset "the last dimension is the one that is divided" begin
        gathered = Horovod.allgather(own(2, 3, me))
        @test same(gathered, cat((input(rank, 2, 3, rank) for rank in ranks)...; dims=3))
        @test push!(Horovod.allgather(me), n) == 0:n
        @test same(Horovod.allgather(zeros(3, 0)), zeros(3, 0))
        @test same(Horovod.allgather(zeros(0, 2)), zeros(0, 2n))

        @test Horovod.alltoall(own(3, n)) == hcat((x[:, me+1] for x in of_all(3, n))...)
        sent = hcat((fill(10me + peer, 2, peer + me) for peer in ranks)...)
        received, splits = Horovod.alltoall(sent, ranks .+ me)
        @test received == hcat((fill(10peer + me, 2, peer + me) for peer in ranks)...)
        @test splits == ranks .+ me

        share = total(3, n + 1)[:, me == 0 ? (1:2) : (me+2:me+2)]
        @test Horovod.reducescatter(own(3, n + 1); op=+) == share
        @test Horovod.reducescatter!(zero(share), own(3, n + 1); op=+) == share
    end

    @testset "send and recv" begin
        Horovod.send(own(2, 3)', mod(me + 1, n); name="ring")
        sender = mod(me - 1, n)
        @test Horovod.recv!(zeros(2, 3)', sender; name="ring") == input(sender, 2, 3)'
    end

    @testset "objects" begin
        @test Horovod.broadcast_object(Dict(:from => "rank $me"); root=1) == Dict(:from => "rank 1")
        @test Horovod.allgather_object("é"^me) == ["é"^rank for rank in ranks]
        expected = me == 0 ? ErrorException : Horovod.ObjectError
        @test_throws expected Horovod.broadcast_object(Unserializable())
        @test_throws "it stays here" Horovod.allgather_object(me == 0 ? Unserializable() : me)
    end

    @testset "process sets" begin
        last_only = Horovod.add_process_set([n - 1])
        @test (Horovod.size(last_only), Horovod.ranks(last_only)) == (1, [n - 1])
        @test Horovod.is_member(last_only) == (me == n - 1)
        if me == n - 1
            @test Horovod.rank(last_only) == 0
            @test Horovod.allgather(me; process_set=last_only) == [me]
            @test Horovod.broadcast_object(:x; root=me, process_set=last_only) === :x
        else
            @test_throws "not a member" Horovod.rank(last_only)
            @test_throws "not a member" Horovod.allreduce(1; process_set=last_only)
        end
        Horovod.remove_process_set(last_only)
        Horovod.add_process_set([0]) # Gets the same id.
        @test_throws "has been removed" Horovod.barrier(; process_set=last_only)
    end

    @testset "join" begin
        me == 0 && @test Horovod.allreduce([5.0]; op=+) == [5.0]
        @test Horovod.join() == 0
    end

    @testset "the timeline" begin
        path = joinpath(ARGS[1], "timeline.json")
        Horovod.start_timeline(path)
        Horovod.allreduce(1.0; name="recorded")
        Horovod.stop_timeline()
        me == 0 && @test occursin("recorded", read(path, String))
    end

    @testset "bad arguments are named, and the job goes on" begin
        @test_throws MismatchError Horovod.allreduce(zeros(me + 1))
        @test_throws MismatchError wait(Horovod.allgather_async(zeros(me + 1, 2)))
        @test_throws InvalidArgumentError Horovod.broadcast(1; root=n)
        @test_throws "-1 is an invalid root" Horovod.broadcast(1; root=-1)
        @test_throws "type String" Horovod.allreduce(["a"])
        @test_throws "type Any" Horovod.allreduce!(Any[1.0])
        @test_throws "type BigInt" Horovod.allgather(big(1))
        @test_throws "op is" Horovod.allreduce(1; op=-)
        @test_throws "NUL" Horovod.allreduce(1; name="a\0b")
        @test_throws "the output is" Horovod.allreduce!(zeros(2), zeros(3))
        @test_throws "the output is" Horovod.reducescatter!(zeros(Float32, 1), zeros(n))
        @test_throws "one integer for each" Horovod.alltoall(zeros(4), [4])
        @test_throws "takes arrays" Horovod.grouped_allreduce!([1.0])
        @test_throws "got a Nothing" Horovod.grouped_allreduce((nothing,))
        @test Horovod.allreduce(1; op=+) == n
    end

    @testset "shutdown ends what is pending, and init joins again" begin
        set = Horovod.add_process_set([1])
        unmatched = Horovod.allreduce_async(1; name="only on rank $me")
        finished = Horovod.allgather_async(me)
        @test timedwait(() -> isready(finished), 60; pollint=0.001) === :ok
        Horovod.shutdown()
        @test fetch(finished) == ranks
        @test_throws Horovod.ShutDownError wait(unmatched)
        Horovod.init(; ranks=reverse(ranks))
        @test Horovod.allgather(me) == reverse(ranks)
        @test_throws "before a shutdown" Horovod.size(set)
    end
end
