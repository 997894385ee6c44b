# Elastic jobs, in which the launcher adds and removes ranks.

const HOSTS_REMOVED, HOSTS_ADDED = Int32(1), Int32(2)
const STATE_EVENTS = (synced=Int32(1), committed=Int32(2))

"Whether the launcher may add and remove ranks."
is_elastic() = (@libhvd hvd_is_elastic()::Cint) != 0

"""
    host_updates() -> (; removed::Bool, added::Bool)

Return the host changes that the launcher has reported to this rank since `init`. Ranks are
notified at slightly different times.
"""
function host_updates()
    changes = Ref(Int32(0))
    GC.@preserve changes check(@libhvd hvd_get_host_updates(address_of(changes)::Address)::Int32)
    return (removed=changes[] & HOSTS_REMOVED != 0, added=changes[] & HOSTS_ADDED != 0)
end

"Tell the launcher that this rank has received the state (`:synced`) or saved it (`:committed`)."
function report_state(event::Symbol)
    haskey(STATE_EVENTS, event) || reject("the event is :$event, but must be :synced or :committed")
    check(@libhvd hvd_report_state(STATE_EVENTS[event]::Int32)::Int32)
end

# Unwinds from a commit to run_elastic.
struct HostsUpdated <: Exception end

"""
    run_elastic(train, state)

Call `train(state, commit)`, and return its result. `train` calls `commit(state)` now and then, at
the same point on every rank, which saves a deep copy. After a failure or a change of hosts, the
job forms again, and `train` is called anew with rank 0's last commit.

A process that the job has removed exits with status 0. If the job is not elastic, a failure is
thrown.
"""
function run_elastic(train, state)
    saved = Ref{Any}(deepcopy(state))
    function commit(new_state)
        saved[] = deepcopy(new_state)
        has_changed = allreduce(any(host_updates()); op=Max, name="Horovod.commit")
        report_state(:committed)
        has_changed && throw(HostsUpdated())
        return nothing
    end
    while true
        try
            init()
            saved[] = broadcast_object(saved[]; name="Horovod.state")
            report_state(:synced)
            return train(deepcopy(saved[]), commit)
        catch error
            cause = root_cause(error)
            cause isa RemovedError && (println(stderr, cause.message); exit(0))
            is_lost = cause isa Union{JobFailedError,ShutDownError} && is_initialized()
            cause isa HostsUpdated || (is_lost && is_elastic()) || rethrow()
        end
        shutdown()
    end
end

# An operation may have failed in a task that `train` has started.
root_cause(error) = error
root_cause(error::TaskFailedException) = root_cause(error.task.result)
root_cause(error::CapturedException) = root_cause(error.ex)
root_cause(error::CompositeException) = isempty(error) ? error : root_cause(first(error))
