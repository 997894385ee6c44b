@testset "observations are assigned round-robin" begin
    @test Horovod.shard(1:7) == ([1, 4, 7], [2, 5, 1], [3, 6, 2])[RANK + 1]
    @test Horovod.shard(1:7; remainder=:drop) == ([1, 4], [2, 5], [3, 6])[RANK + 1]
    @test Horovod.shard(1:7; remainder=:keep) == ([1, 4, 7], [2, 5], [3, 6])[RANK + 1]
    @test Horovod.shard(["only"]) == ["only"]
    @test Horovod.shard(zeros(2, 0)) == zeros(2, 0)
end

@testset "a shuffle is the same on all ranks, and new in each epoch" begin
    order(; options...) = Horovod.allgather(Horovod.shard(1:60; shuffle=true, options...))
    orders = [order(seed=1, epoch=2), order(seed=1, epoch=3), order(seed=2, epoch=1)]
    @test all(found -> sort(found) == 1:60, orders)
    @test allunique(orders)
    @test order(seed=1, epoch=2) == orders[1]
end

@testset "a shuffle is the same in every version of Julia" begin
    order = [1, 9, 3, 4, 2, 7, 6, 8, 5]  # By SplitMix64 in Python's integers.
    @test Horovod.shard(1:9; shuffle=true, seed=-7, epoch=2) == order[(RANK + 1):3:end]
end

@testset "the arrays of a tuple stay in step, along their last dimension" begin
    images = reshape(1:36, 2, 3, 6)
    share = Horovod.shard((; images, labels=(1:6,)); shuffle=true)
    @test share.images == images[:, :, share.labels[1]]
    @test size(share.images) == (2, 3, 2)
end

@testset "a process set shares among its members" begin
    if RANK == 1
        @test_throws "not a member" Horovod.shard(1:4; process_set=OUTER)
    else
        @test Horovod.shard(1:4; process_set=OUTER) == (RANK == 0 ? [1, 3] : [2, 4])
    end
end

@testset "bad arguments are named" begin
    @test_throws "(3, 2)" Horovod.shard((zeros(2, 3), zeros(2)))
    @test_throws "not :wrap" Horovod.shard(1:3; remainder=:wrap)
    @test_throws "needs an array" Horovod.shard(3)
end
