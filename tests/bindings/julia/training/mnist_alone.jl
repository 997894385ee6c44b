# Checks the parts of the MNIST example, and then runs it as one process with this one's arguments.

using Test

include(joinpath(@__DIR__, "..", "..", "..", "..", "examples", "julia_mnist.jl"))

const IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"

idx(shape, data) = UInt8[0; 0; 8; length(shape); reinterpret(UInt8, hton.(UInt32.(shape))); data]
gzip(bytes) = read(pipeline(`gzip`; stdin=IOBuffer(bytes)))

"Load two images, after replacing a file's content, or removing the file for `nothing`."
function load_with(name, content)
    mktempdir() do folder
        for part in ("train", "t10k")
            write("$folder/$part-images-idx3-ubyte", idx([2, 28, 28], repeat([0, 255]; inner=784)))
            write("$folder/$part-labels-idx1-ubyte", idx([2], [3, 9]))
        end
        rm(joinpath(folder, chopsuffix(name, ".gz")))
        content === nothing || write(joinpath(folder, name), content)
        load_idx(folder)
    end
end

@testset "the MNIST example" begin
    @testset "its gradient is that of its loss" begin
        rng = Xoshiro(1)
        model = map(layer -> map(x -> x + 0.1 * randn(rng, size(x)), layer), make_model(rng))
        images, labels = rand(rng, SIDE^2, 3), [0, 9, 4]
        _, gradient = loss_and_gradient(model, images, labels)
        for layer in keys(model), part in (:weight, :bias)
            parameter = model[layer][part]
            direction = randn(rng, size(parameter))
            parameter .+= 1e-6 .* direction
            above, _ = loss_and_gradient(model, images, labels)
            parameter .-= 2e-6 .* direction
            below, _ = loss_and_gradient(model, images, labels)
            parameter .+= 1e-6 .* direction
            @test sum(gradient[layer][part] .* direction) ≈ (above - below) / 2e-6 rtol = 1e-5
        end
    end

    @testset "it reads IDX files, gzipped or not" begin
        training_set, test_set = load_with("$LABELS.gz", gzip(idx([2], [7, 0])))
        @test (training_set.labels, test_set.labels) == ([7, 0], [3, 9])
        @test training_set.images == [zeros(784) ones(784)]
    end

    @testset "it names what is wrong with the data" begin
        @test_throws "is not a directory" load_idx(@__FILE__)
        @test_throws "neither $LABELS nor" load_with(LABELS, nothing)
        @test_throws "$LABELS is not an IDX file" load_with(LABELS, "<html>not found</html>")
        @test_throws "$LABELS has 1 bytes of data, but promises 2" load_with(LABELS, idx([2], [1]))
        @test_throws "$LABELS has no entries" load_with(LABELS, idx([0], []))
        @test_throws "$LABELS has the label 10" load_with(LABELS, idx([2], [1, 10]))
        @test_throws "has 2 images, but" load_with(LABELS, idx([1], [1]))
        @test_throws "1x2 pixels" load_with(IMAGES, idx([2, 1, 2], 1:4))
        packed = gzip(idx([2], [7, 0]))
        @test_throws "$LABELS: unexpected end of file" load_with(LABELS, packed[1:(end - 3)])
        packed[end - 5] ⊻= 1
        @test_throws "$LABELS: incorrect data check" load_with(LABELS, packed)
        mktemp() do path, _
            write(path, "1,256\n")
            @test_throws "numbers from 0 to 255" load_mlxtend(path)
            write(path, "1,255\n")
            @test_throws "does not hold 5,000 digits" load_mlxtend(path)
        end
        withenv("HOROVOD_LIBRARY" => nothing, "PATH" => @__DIR__) do
            @test_throws "pip install mlxtend" find_mlxtend()
        end
    end

    @testset "it names what is wrong with the options" begin
        @test_throws "--epochs must be a whole number above 0" parse_options(["--epochs", "1.5"])
        @test_throws "--lr must be a number above 0" parse_options(["--lr", "NaN"])
        @test_throws "--seed needs a value" parse_options(["--seed"])
        @test_throws "unknown option --fast" parse_options(["--fast"])
        @test_throws "--save must name a file" parse_options(["--save", @__DIR__])
    end
end

main(ARGS)
