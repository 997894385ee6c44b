# Roundel's images. From the root of the checkout, with cpu, gpu or ray in both places:
#
#   docker build --file deploy/Dockerfile --target cpu --tag roundel:0.1.0-cpu .

FROM debian:12 AS wheel
COPY scripts/build-packages.txt /
RUN apt-get update \
 && sed 's/#.*//' /build-packages.txt \
  | DEBIAN_FRONTEND=noninteractive xargs apt-get install --yes --no-install-recommends
COPY . /source
RUN /source/deploy/image/build-wheels /dist
RUN /source/deploy/image/arrange-examples /examples

FROM debian:12 AS base
# The second line of packages has the libraries that the wheel is linked to.
# Installing the SSH server generates host keys, which everyone who has the image would share.
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
      ca-certificates libpmix2 openmpi-bin openssh-client openssh-server python3 python3-venv \
      libfmt9 libgloo0 libhwloc15 libhwy1 libspdlog1.10 libssh2-1 libssl3 libyaml-cpp0.7 \
 && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_*
# sshd treats an account with the default password, "!", as locked.
# The home is the working directory, in which a pod must be able to write whatever its user id.
RUN useradd --uid 1000 --create-home --shell /bin/bash --password '*' horovod \
 && chmod 1777 /home/horovod
ENV PATH=/horovod/venv/bin:$PATH
RUN python3 -m venv /horovod/venv && pip install --no-cache-dir uv
COPY --from=wheel /dist /horovod/dist
COPY --from=wheel /examples /horovod/examples
COPY deploy/image/install-roundel /horovod/
WORKDIR /home/horovod

# PyTorch from PyPI may be built for a later CUDA than TensorFlow, and the two sets of NVIDIA's
# wheels overwrite each other.
FROM base AS gpu
ARG EXTRAS=tensorflow-gpu,pytorch
ARG TORCH_BACKEND=cu128
RUN /horovod/install-roundel "$EXTRAS" "$TORCH_BACKEND"
# CUDA and NCCL come as wheels. The node brings the driver, which some clusters mount here.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000:1000

FROM base AS ray
ARG EXTRAS=tensorflow-cpu,pytorch,ray
ARG TORCH_BACKEND=cpu
RUN /horovod/install-roundel "$EXTRAS" "$TORCH_BACKEND" 'ray[default]'
USER 1000:1000

# The last stage is the default target.
FROM base AS cpu
ARG EXTRAS=tensorflow-cpu,pytorch
ARG TORCH_BACKEND=cpu
RUN /horovod/install-roundel "$EXTRAS" "$TORCH_BACKEND"
USER 1000:1000
