# For two ranks with one thread each: what a shutdown must keep, and what it must end.
import Horovod
using Test

Horovod.init()
const me = Horovod.rank()

copies_of(set) = (deepcopy(set), Horovod.allgather_object(set)...)

@testset "resets" begin
    @testset "a task that has not woken yet still gets its finished result" begin
        handle = Horovod.recv_async!([0], me)
        waiter = @async fetch(handle)
        yield()
        Horovod.send_async([7], me)
        arrived = Horovod.barrier_async()
        while !(isready(handle) && isready(arrived)) end # Without yielding to the waiter.
        Horovod.shutdown()
        @test fetch(waiter) == [7]
    end

    @testset "copies of a process set end with it" begin
        Horovod.init()
        @test all(set -> Horovod.ranks(set) == [0, 1], copies_of(Horovod.global_process_set))
        copies = copies_of(Horovod.add_process_set([0]))
        @test all(set -> Horovod.is_member(set) == (me == 0), copies)
        Horovod.barrier()
        Horovod.shutdown()
        Horovod.init()
        Horovod.add_process_set([1]) # It gets the same id.
        for set in copies
            @test_throws "before a shutdown" Horovod.is_member(set)
        end
        Horovod.barrier()
    end
end
