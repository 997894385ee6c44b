# Runs on two ranks with one thread each. Rank 1 holds back until Ctrl-C has ended rank 0's wait.
import Horovod
using Test

Base.exit_on_sigint(false)
const me = parse(Int, ENV["HOROVOD_RANK"])

function interrupt(action, event)
    path = joinpath(ARGS[1], event)
    if me == 0
        # The signal arrives inside this block, however slow the machine is.
        @test_throws InterruptException begin
            @ccall system("(sleep 0.5; kill -INT $(getpid())) &"::Cstring)::Cint
            action()
        end
        touch(path)
    end
    while !isfile(path)
        sleep(0.01)
    end
end

@testset "interrupts" begin
    Horovod.version()
    interrupt(Horovod.init, "init")
    @test !Horovod.is_initialized()
    Horovod.init()

    start() = Horovod.allreduce_async!(fill(1.0 + me, 500); op=+)
    wait(start())
    handle = me == 0 ? start() : nothing
    interrupt(() -> wait(handle), "wait")
    GC.gc()
    @test all(==(3), fetch(me == 0 ? handle : start()))
end
