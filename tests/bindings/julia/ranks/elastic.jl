# Rank 0 dies in step 3, after it has changed its state and before the commit.
import Horovod

final = Horovod.run_elastic((sizes=Int[],)) do state, commit
    while length(state.sizes) < 4
        push!(state.sizes, Horovod.allreduce(1; op=+))
        if state.sizes == [2, 2, 2] && Horovod.rank() == 0
            @ccall raise(9::Cint)::Cint
        end
        @sync @async asyncmap(_ -> Horovod.barrier(), [1]) # Each wraps the error.
        commit(state)
    end
    return state
end
println(final.sizes)
