# Finds libhvd, and calls it.

const LIBRARY = Ref(C_NULL)
const LIBRARY_LOCK = ReentrantLock()

function library_of_launcher()
    launcher = Sys.which("horovodrun")
    launcher === nothing && return ""
    command = pipeline(ignorestatus(`$launcher --print-library`); stdin=devnull, stderr=devnull)
    path = readchomp(command)
    return isfile(path) ? String(path) : ""
end

function open_library()
    path = get(ENV, "HOROVOD_LIBRARY", "")
    isempty(path) && (path = library_of_launcher())
    isempty(path) && (path = "libhvd.so.1")
    try
        return Libdl.dlopen(path)
    catch cause
        cause isa ErrorException || rethrow()
        throw(LibraryError("$(cause.msg)\nStart Julia with horovodrun, put horovodrun on PATH, \
                            or set HOROVOD_LIBRARY to the full path of libhvd.so.1"))
    end
end

function library()
    @lock LIBRARY_LOCK begin
        if LIBRARY[] == C_NULL
            LIBRARY[] = open_library()
            # Look this up now: taking the lock after an error could move the task to another
            # thread.
            LAST_ERROR[] = Libdl.dlsym(LIBRARY[], :hvd_last_error)
        end
        return LIBRARY[]
    end
end

@noinline look_up!(cache::Ref{Ptr{Cvoid}}, name::Symbol) = cache[] = Libdl.dlsym(library(), name)

"""
    @libhvd name(argument::Type, ...)::Result

Like `@ccall`, but other threads may collect garbage meanwhile. So each argument must be a plain
value, and the caller preserves what it points to.
"""
macro libhvd(signature)
    call, result = signature.args
    name, arguments = call.args[1], call.args[2:end]
    types = [argument.args[2] for argument in arguments]
    values = [gensym() for _ in arguments]
    conversions = [:($value = convert($type, $(argument.args[1])))
                   for (value, type, argument) in zip(values, types, arguments)]
    cache, address, state, outcome = Ref(C_NULL), gensym(), gensym(), gensym()
    typed = [:($value::$type) for (value, type) in zip(values, types)]
    foreign = :($(Expr(:$, address))($(typed...))::$result)
    safely = if VERSION >= v"1.12"
        :(@ccall gc_safe = true $foreign)
    else
        quote
            $state = @ccall jl_gc_safe_enter()::Int8
            $outcome = @ccall $foreign
            @ccall jl_gc_safe_leave($state::Int8)::Cvoid
            $outcome
        end
    end
    return esc(quote
        $(conversions...)
        $address = $cache[] == C_NULL ? look_up!($cache, $(QuoteNode(name))) : $cache[]
        $safely
    end)
end

const LAST_ERROR = Ref(C_NULL)

# The message is thread-local, so the task must not yield between the failed call and this one.
@noinline function error_of(status::Int32)::HorovodError
    message = unsafe_string(ccall(LAST_ERROR[], Cstring, ()))
    return get(ERROR_OF_STATUS, status, JobFailedError)(message)
end

check(status::Int32) = status == OK ? nothing : throw(error_of(status))

# The caller must preserve `cell`. Unlike ccall's own conversions, this keeps nothing alive.
address_of(cell::Base.RefValue) = pointer_from_objref(cell)

function c_string(text::AbstractString, role::String)
    '\0' in text && reject("the $role $(repr(text)) holds a NUL character")
    return String(text)
end

"The library's version: the compatible Horovod release, then Roundel's own."
version() = VersionNumber(unsafe_string(@libhvd hvd_version()::Ptr{UInt8}))
