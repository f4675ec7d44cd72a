# From the repository's root: docker build -f deploy/Dockerfile --target cpu -t kvbaton:cpu .
# The other targets are cuda and tpu.

FROM python:3.12-slim AS base
# gcc stays in the image because Triton compiles C code at run time. Redis is for `kvbaton serve`.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev redis-server tini wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home kvbaton \
    && install -d -o kvbaton /home/kvbaton/.cache
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 HOME=/home/kvbaton
WORKDIR /home/kvbaton
EXPOSE 8000 50051
# Without tini a group would be PID 1, and would ignore SIGTERM while it loads.
ENTRYPOINT ["tini", "--", "kvbaton"]
CMD ["--help"]

FROM base AS cpu
# Set this to PyTorch's index of CPU builds to make the image several GB smaller.
ARG TORCH_INDEX=""
RUN pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
RUN --mount=target=/src,rw pip install "/src[otel,ray,transformers]"
USER 10001

# torch's own wheels bring CUDA and Triton; the container runtime brings the driver.
FROM base AS cuda
# GKE mounts the driver at /usr/local/nvidia, and does not add it to the library path.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
RUN --mount=target=/src,rw pip install "/src[otel,ray]"
USER 10001

# KubeRay probes and submits through Ray's dashboard, which ray[default] has.
FROM base AS tpu
RUN --mount=target=/src,rw pip install "/src[otel,ray,tpu]" "ray[default]"
USER 10001
