# Runs on two ranks. Most of these tests would hang if a wait blocked other tasks or the collector.
import Horovod
using Test

const folder = ARGS[1]
announce(event) = touch(joinpath(folder, event))
function await(event) # Without Julia's event loop, which the main thread may be holding up.
    while !isfile(joinpath(folder, event))
        Libc.systemsleep(0.005)
        GC.safepoint()
    end
end

Horovod.init()
const me = Horovod.rank()

@noinline function start_and_drop(name)
    x = ones(500)
    Horovod.allreduce_async!(x; name)
    return WeakRef(x)
end

@testset "concurrency" begin
    @testset "tasks block in opposite orders" begin
        order = me == 0 ? (1:20) : (20:-1:1)
        tasks = [@async Horovod.allreduce(index + me; op=+, name="task $index") for index in order]
        @test fetch.(tasks) == 2 .* order .+ 1
    end

    @testset "threads gather while garbage is collected" begin
        gather(index) = all(1:50) do step
            step % 25 == 0 && GC.gc(false)
            handle = Horovod.allgather_async(fill(index + step, 20); name="async $index")
            sum = Horovod.allreduce(step; op=+, name="blocking $index")
            return sum == 2step && fetch(handle) == fill(index + step, 40)
        end
        @test all(fetch, [Threads.@spawn gather(index) for index in 1:6])
    end

    @testset "errors keep their own messages" begin
        fail(index) = try
            Horovod.allreduce(zeros(me + 1); name="<$index>")
        catch error
            error isa Horovod.MismatchError && occursin("<$index>", error.message)
        end
        @test all(fetch, [Threads.@spawn fail(index) for index in 1:20])
    end

    @testset "many tasks wait for one handle" begin
        me == 1 && Horovod.barrier()
        x = [1.0 + me 2; 3 4]'
        handle = Horovod.allreduce_async!(x; op=+, name="shared")
        waiters = [Threads.@spawn fetch(handle) for _ in 1:4]
        if me == 0
            sleep(0.05)
            @test !isready(handle)
            Horovod.barrier()
        end
        @test all(waiter -> fetch(waiter) === x, waiters)
        @test isready(handle) && x == [3 6; 4 8]
    end

    @testset "garbage is collected while a thread is in the library" begin
        Horovod.remove_process_set(Horovod.add_process_set([0])) # Compiles it.
        if me == 0
            Threads.@spawn begin
                await("blocking")
                Libc.systemsleep(0.2)
                GC.gc()
                announce("collected")
            end
            announce("blocking")
        else
            await("collected")
        end
        @test Horovod.size(Horovod.add_process_set([0])) == 1
    end

    @testset "a dropped handle keeps its memory until the end, and no longer" begin
        me == 1 && Horovod.barrier()
        memory = start_and_drop("dropped")
        if me == 0
            GC.gc()
            @test (() -> memory.value !== nothing)()
            Horovod.barrier()
        end
        Horovod.barrier()
        foreach(wait, [Horovod.barrier_async() for _ in 1:100])
        GC.gc()
        @test memory.value === nothing
    end
end

# The process must exit cleanly with this operation still unmatched.
Horovod.allreduce_async(zeros(100); name="only on rank $me")
Horovod.barrier()
