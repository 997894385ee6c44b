# Keeps the memory of operations in flight alive, and waits for them without blocking other tasks.
#
# Each operation has an AsyncCondition, which the library notifies through libuv. The package runs
# no background task, because that task would swallow a Ctrl-C that is meant for the waiting one.

"""
An operation in flight, from one of the `_async` functions. `fetch` waits and returns its result,
`wait` only waits, and `isready` tells whether they would return at once. The first two throw the
operation's error. All may be repeated, from any task.
"""
mutable struct Handle
    const request::UInt64
    const condition::Base.AsyncCondition
    const lock::ReentrantLock # Only its holder waits on the condition and builds the result.
    call::Union{Call,Nothing} # Nothing once the library has released the memory.
    error::Union{HorovodError,Nothing}
    finish::Any               # Builds the result, and is then dropped.
    result::Any
end

# The library may write to these operations' memory, even if the program has dropped their handles.
const IN_FLIGHT = Set{Handle}()
const SPARE_CONDITIONS = Base.AsyncCondition[]
const FLIGHT_LOCK = ReentrantLock()
const FEWEST_TO_SWEEP = 8
const SWEEP_AT = Ref(FEWEST_TO_SWEEP)

# A blocking call first waits this long inside the library, on its own thread. So when the ranks are
# in step, it needs no other thread and no wake-up.
const FIRST_WAIT_MS = 2

# A spare condition may have a notification left from its last operation, which costs an extra poll.
function take_condition()
    condition = @lock FLIGHT_LOCK isempty(SPARE_CONDITIONS) ? nothing : pop!(SPARE_CONDITIONS)
    return condition === nothing ? Base.AsyncCondition() : condition
end

recycle(condition::Base.AsyncCondition) = @lock FLIGHT_LOCK push!(SPARE_CONDITIONS, condition)

function start_with_condition(call::Call, flags::UInt32)
    condition = take_condition()
    try
        return start_request(call, flags, condition), condition
    catch
        recycle(condition)
        rethrow()
    end
end

function track(request::UInt64, condition::Base.AsyncCondition, call::Call,
               @nospecialize(finish))
    handle = Handle(request, condition, ReentrantLock(), call, nothing, finish, nothing)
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

# Collects the outcome if the operation has finished, and returns whether it has. This does not take
# the handle's lock, so a shutdown can save the outcome for a task that has not woken yet.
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

# Like collect_outcome!, but also recycles the condition. The caller holds the handle's lock, so no
# task is waiting on the condition.
function try_settle!(handle::Handle)
    collect_outcome!(handle) || return false
    disable_sigint() do
        @lock FLIGHT_LOCK pop!(IN_FLIGHT, handle, nothing) === nothing || recycle(handle.condition)
    end
    return true
end

# Releases the operations that have finished and that no task is waiting for.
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
    return disable_sigint(() -> track(start_with_condition(call, UInt32(0))..., call, pending[]))
end

function perform(call::Call)
    # An interrupt between starting and tracking the operation could free memory that is in use.
    handle = disable_sigint() do
        request, condition = start_with_condition(call, WAIT_FOLLOWS)
        status = GC.@preserve call condition wait_for_request(request, FIRST_WAIT_MS)
        status == PENDING && return track(request, condition, call, nothing)
        error = error_of_wait(status)
        recycle(condition)
        return error === nothing ? nothing : throw(error)
    end
    handle === nothing || wait(handle)
    return nothing
end

function Base.fetch(handle::Handle)
    @lock handle.lock begin
        while !try_settle!(handle)
            wait(handle.condition)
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
