# Compiles the common calls with the package, so that a job starts quickly. Nothing is run, since
# that would need the library.

for f in (init, shutdown, is_initialized, rank, size, local_rank, local_size, cross_rank,
          cross_size, barrier, join, __init__)
    precompile(f, ())
end
precompile(leave_at_exit, (Cint,))
precompile(is_interrupted, (Ptr{Cvoid},))
precompile(perform, (Call,))
precompile(start, (Call, Any))
precompile(free_untaken, (Gathered,))
foreach(f -> precompile(f, (Handle,)), (fetch, wait, isready))
foreach(f -> precompile(f, (Any,)), (broadcast_object, allgather_object))
foreach(f -> precompile(f, (Vector{Any},)), (grouped_allreduce!, grouped_broadcast!))

for T in (Float32, Float64, Int)
    foreach(f -> precompile(f, (T,)), (allreduce, broadcast, allgather))
    for A in (Vector{T}, Matrix{T})
        foreach(f -> precompile(f, (A,)), (allreduce, allreduce!, broadcast!, dense, Buffer))
        precompile(copy_back!, (A, A))
    end
end
