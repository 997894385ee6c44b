# Joining and leaving the job, this process's place in it, and the timeline.

# Runs on the thread that called hvd_init. No exception may unwind through the library's frames.
function is_interrupted(::Ptr{Cvoid})::Cint
    try
        reenable_sigint(() -> nothing)
        return 0
    catch
        return 1
    end
end

"""
    init(; ranks=nothing)

Join the job, and return when every rank has. Without a launcher this process is rank 0 of 1. A
repeated call does nothing. With `ranks`, only the listed ranks form the job, renumbered
in that order.
"""
function init(; ranks=nothing)
    members = ranks === nothing ? Int32[] : Int32[c_rank(rank, "rank") for rank in ranks]
    join_job(members)
end

function join_job(members::Vector{Int32})
    library()
    interrupted = @cfunction(is_interrupted, Cint, (Ptr{Cvoid},))
    options = Ref(CInitOptions(sizeof(CInitOptions), interrupted, C_NULL, pointer(members),
                               length(members), C_NULL, C_NULL, C_NULL))
    try
        disable_sigint() do
            GC.@preserve members options begin
                check(@libhvd hvd_init(address_of(options)::Address)::Int32)
            end
        end
    catch error
        error isa InterruptedError ? throw(InterruptException()) : rethrow()
    end
    return nothing
end

"""
    shutdown()

Leave the job, and forget all process sets. Operations that have not finished fail with a
`ShutDownError`, here and on the other ranks. It runs by itself when Julia exits.
"""
function shutdown()
    LIBRARY[] == C_NULL && return nothing
    disable_sigint() do
        sweep() # Keeps the results of what has finished.
        check(@libhvd hvd_shutdown()::Int32)
        sweep()
        forget_process_sets()
    end
    return nothing
end

# After a fatal signal, Julia runs its exit hooks with this status, on top of whatever the thread
# was doing. That may be a call of the library, for which a shutdown would wait for ever.
const STATUS_AFTER_SIGNAL = 128

# The library's own exit handler would run too late: by then Julia has closed the AsyncConditions.
leave_at_exit(status::Integer) = status == STATUS_AFTER_SIGNAL ? nothing : shutdown()

__init__() = atexit(leave_at_exit)

"Whether this process is between `init` and its own `shutdown`."
is_initialized() = LIBRARY[] != C_NULL && (@libhvd hvd_is_initialized()::Cint) != 0

function layout()
    place = Ref(CLayout(sizeof(CLayout), 0, 0, 0, 0, 0, 0, 0))
    GC.@preserve place check(@libhvd hvd_get_layout(address_of(place)::Address)::Int32)
    return place[]
end

rank() = Int(layout().rank)
size() = Int(layout().size)

"This process's number among the ranks of its host. It counts from 0."
local_rank() = Int(layout().local_rank)

"The number of ranks on this host."
local_size() = Int(layout().local_size)

"This process's number among the ranks that have its local rank. It counts from 0."
cross_rank() = Int(layout().cross_rank)

"The number of ranks that have this local rank."
cross_size() = Int(layout().cross_size)

"Whether all hosts have the same number of ranks."
is_homogeneous() = layout().is_homogeneous != 0

"Have rank 0 record its operations in `path`, as Chrome trace JSON."
function start_timeline(path::AbstractString; mark_cycles::Bool=false)
    text = c_string(path, "path")
    GC.@preserve text begin
        check(@libhvd hvd_start_timeline(pointer(text)::Ptr{UInt8}, mark_cycles::Cint)::Int32)
    end
end

"Finish the file that `start_timeline` began."
stop_timeline() = check(@libhvd hvd_stop_timeline()::Int32)
