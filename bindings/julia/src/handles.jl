# Operations in flight: keeps their memory alive, and waits without holding up other tasks.
#
# Each has a bell, which the library rings through libuv. No task of ours runs in the background,
# where it would swallow the Ctrl-C that is meant for the one that waits.

"""
An operation in flight, from one of the `_async` functions. `fetch` waits and returns its result,
`wait` only waits, and `isready` tells whether they would return at once. The first two throw the
operation's error. All may be repeated, from any task.
"""
mutable struct Handle
    const request::UInt64
    const bell::Base.AsyncCondition
    const lock::ReentrantLock # Its holder alone listens to the bell, and makes the result.
    call::Union{Call,Nothing} # Nothing once the library has let go of the memory.
    error::Union{HorovodError,Nothing}
    finish::Any               # Makes the result, and is then dropped.
    result::Any
end

# The library may write to the memory of these, whether or not the program still has the handle.
const IN_FLIGHT = Set{Handle}()
const SPARE_BELLS = Base.AsyncCondition[]
const FLIGHT_LOCK = ReentrantLock()
const FEWEST_TO_SWEEP = 8
const SWEEP_AT = Ref(FEWEST_TO_SWEEP)

# A blocking call first keeps its thread for this long, and so needs no other thread and no wake-up
# when the ranks are in step.
const FIRST_WAIT_MS = 2

# A spare one may still be ringing for its last operation, which costs the next one a poll.
function take_bell()
    bell = @lock FLIGHT_LOCK isempty(SPARE_BELLS) ? nothing : pop!(SPARE_BELLS)
    return bell === nothing ? Base.AsyncCondition() : bell
end

give_back(bell::Base.AsyncCondition) = @lock FLIGHT_LOCK push!(SPARE_BELLS, bell)

function start_with_bell(call::Call, flags::UInt32)
    bell = take_bell()
    try
        return start_request(call, flags, bell), bell
    catch
        give_back(bell)
        rethrow()
    end
end

function track(request::UInt64, bell::Base.AsyncCondition, call::Call, @nospecialize(finish))
    handle = Handle(request, bell, ReentrantLock(), call, nothing, finish, nothing)
    @lock FLIGHT_LOCK push!(IN_FLIGHT, handle)
    return handle
end

wait_for_request(request::UInt64, ms::Int) = @libhvd hvd_wait(request::UInt64, ms::Int64)::Int32

# A request is stale once its outcome has been collected, or after a shutdown.
function state_of(request::UInt64)
    finished = Ref(Cint(0))
    status = GC.@preserve finished begin
        @libhvd hvd_poll(request::UInt64, address_of(finished)::Address)::Int32
    end
    return status != OK ? :stale : finished[] == 0 ? :pending : :finished
end

# Only a shutdown, maybe on another thread, makes a request stale before its outcome is collected.
function error_of_wait(status::Int32)
    status == OK && return nothing
    error = error_of(status)
    error isa InvalidArgumentError || return error
    return ShutDownError("this rank called shutdown before the operation finished")
end

# Collects the outcome if there is one, and says so. It needs no lock of the handle, so a shutdown
# can save the outcome for a task that has not woken yet.
function collect_outcome!(handle::Handle)
    disable_sigint() do
        @lock FLIGHT_LOCK begin
            handle.call === nothing && return true
            state_of(handle.request) === :pending && return false
            handle.error = error_of_wait(wait_for_request(handle.request, 0))
            handle.call = nothing
            return true
        end
    end
end

# The same, and frees the bell. The caller holds the handle's lock, so nobody listens to it.
function try_settle!(handle::Handle)
    collect_outcome!(handle) || return false
    disable_sigint() do
        @lock FLIGHT_LOCK pop!(IN_FLIGHT, handle, nothing) === nothing || give_back(handle.bell)
    end
    return true
end

# Lets go of the operations that have finished while nobody waits for them.
function sweep()
    for handle in @lock FLIGHT_LOCK collect(IN_FLIGHT)
        collect_outcome!(handle) || continue
        trylock(handle.lock) || continue
        try
            try_settle!(handle)
        finally
            unlock(handle.lock)
        end
    end
    @lock FLIGHT_LOCK SWEEP_AT[] = max(FEWEST_TO_SWEEP, 2 * length(IN_FLIGHT))
    return nothing
end

sweep_if_due() = (@lock FLIGHT_LOCK length(IN_FLIGHT) >= SWEEP_AT[]) ? sweep() : nothing

function start(call::Call, @nospecialize(finish))
    sweep_if_due()
    pending = Ref{Any}(finish) # So that the closure below has one type.
    return disable_sigint(() -> track(start_with_bell(call, UInt32(0))..., call, pending[]))
end

function perform(call::Call)
    # After an interrupt between the start and the tracking, memory in use could be freed.
    handle = disable_sigint() do
        request, bell = start_with_bell(call, WAIT_FOLLOWS)
        status = GC.@preserve call bell wait_for_request(request, FIRST_WAIT_MS)
        status == PENDING && return track(request, bell, call, nothing)
        error = error_of_wait(status)
        give_back(bell)
        return error === nothing ? nothing : throw(error)
    end
    handle === nothing || wait(handle)
    return nothing
end

function Base.fetch(handle::Handle)
    @lock handle.lock begin
        while !try_settle!(handle)
            wait(handle.bell)
        end
        handle.error === nothing || throw(handle.error)
        if handle.finish !== nothing
            disable_sigint() do
                handle.result = Base.invokelatest(handle.finish)
                handle.finish = nothing
            end
        end
        return handle.result
    end
end

Base.wait(handle::Handle) = (fetch(handle); nothing)

Base.isready(handle::Handle) = disable_sigint(() -> state_of(handle.request) !== :pending)

function Base.show(io::IO, handle::Handle)
    print(io, "Horovod.Handle(", isready(handle) ? "ready" : "pending", ")")
end
