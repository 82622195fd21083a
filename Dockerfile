# The targets are `gpu`, the default, and `cpu`. CUDA comes as Python packages, so the host needs only a driver.

FROM python:3.12.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

FROM base AS wheel
WORKDIR /opt/build
COPY deploy/requirements/build.txt ./
RUN python -m venv env && env/bin/pip install --no-deps -r build.txt
COPY pyproject.toml README.md source/
COPY proto source/proto
COPY graph source/graph
COPY client source/client
COPY server source/server
RUN env/bin/pip wheel --no-deps --no-build-isolation --wheel-dir wheels ./source

FROM base AS pinned-cpu
WORKDIR /opt/build
COPY deploy/requirements/cpu.txt ./
RUN python -m venv /opt/gradwire && /opt/gradwire/bin/pip install --no-deps -r cpu.txt

FROM pinned-cpu AS pinned-gpu
COPY deploy/requirements/gpu.txt ./
RUN /opt/gradwire/bin/pip install --no-deps -r gpu.txt

# With no index, these two fail unless the pins are all that the extra needs.
FROM pinned-cpu AS installed-cpu
COPY --from=wheel /opt/build/wheels wheels
RUN /opt/gradwire/bin/pip install --no-index --find-links wheels 'gradwire[server]'

FROM pinned-gpu AS installed-gpu
COPY --from=wheel /opt/build/wheels wheels
RUN /opt/gradwire/bin/pip install --no-index --find-links wheels 'gradwire[cuda13]' && mkdir /opt/gradwire/cupy

FROM base AS runtime
# Mount a volume here to keep machine code across restarts. A new volume takes this mode.
RUN mkdir -m 777 /opt/cache
ENV PATH=/opt/gradwire/bin:$PATH \
    GRADWIRE_LISTEN=0.0.0.0:50051 \
    GRADWIRE_HEALTH_LISTEN=0.0.0.0:50052 \
    GRADWIRE_METRICS_LISTEN=0.0.0.0:9464 \
    GRADWIRE_CACHE_DIR=/opt/cache \
    GRADWIRE_LOG_FORMAT=json
USER 10001:10001
EXPOSE 50051 50052 9464
HEALTHCHECK --interval=10s --timeout=10s --start-period=120s CMD ["gradwire", "health", "127.0.0.1:50052"]
ENTRYPOINT ["gradwire-server"]

FROM runtime AS cpu
COPY --from=installed-cpu /opt/gradwire /opt/gradwire
ENV GRADWIRE_DEVICE=cpu

FROM runtime AS gpu
COPY --from=installed-gpu /opt/gradwire /opt/gradwire
# CuPy needs a temporary directory, and /dev/shm is writable on a read-only root. Its cache must exist, but stays empty.
ENV GRADWIRE_DEVICE=cuda \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TMPDIR=/dev/shm \
    CUPY_CACHE_DIR=/opt/gradwire/cupy \
    CUPY_CACHE_IN_MEMORY=1
