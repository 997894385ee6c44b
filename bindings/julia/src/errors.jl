# The exceptions: one for each status of hvd.h, and two of the package's own.

"The supertype of this package's exceptions. Each has a `message`."
abstract type HorovodError <: Exception end

for (name, meaning) in (
    :InvalidArgumentError => "An argument is wrong, and nothing was started.",
    :NotInitializedError => "`init` has not been called.",
    :MismatchError => "The ranks disagree on an operation. The job stays usable.",
    :ShutDownError => "A rank, maybe this one, left the job before the operation ran.",
    :JobFailedError => "The job cannot go on, as when a rank has died.",
    :InterruptedError => "A wait for the other ranks was interrupted.",
    :OperatingSystemError => "The operating system refused something.",
    :RemovedError => "An elastic job has removed this process, which should exit.",
    :LibraryError => "`libhvd` cannot be found or loaded.",
    :ObjectError => "Another rank could not serialize its object. The job stays usable.",
)
    @eval begin
        struct $name <: HorovodError
            message::String
        end
        @doc $meaning $name
    end
end

function Base.showerror(io::IO, error::HorovodError)
    print(io, "Horovod.", nameof(typeof(error)), ": ", error.message)
end

const OK = Int32(0)
const PENDING = Int32(1)
const ERROR_OF_STATUS = Dict{Int32,DataType}(
    2 => InvalidArgumentError,
    3 => NotInitializedError,
    4 => MismatchError,
    5 => ShutDownError,
    6 => JobFailedError,
    7 => InterruptedError,
    8 => OperatingSystemError,
    9 => RemovedError,
)

@noinline reject(message::AbstractString) = throw(InvalidArgumentError(message))
