# From the repository's root: docker build --file docker/Dockerfile --tag tilestream .
# For a CUDA 12 driver or a V100, add: --build-arg CUDA=12

# The wheels bring their own CUDA libraries and NVRTC, so the base needs no CUDA.
ARG BASE=ubuntu:24.04
FROM ${BASE}

# NVIDIA's container toolkit reads these, and adds the host's driver. Kubernetes may put it in /usr/local/nvidia.
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64

# Triton builds its launchers at run time, with a C compiler and Python's headers, and torch.compile calls g++.
# Versions are left open because Ubuntu withdraws a package when it patches it.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

# 12 or 13.
ARG CUDA=13
# The extras of pyproject.toml, with commas between. It may be empty.
ARG EXTRAS=formats,gcs,ray,s3,view
COPY pyproject.toml README.md /src/
COPY engine /src/engine
COPY kernels /src/kernels
# An old pip downloads many versions of PyTorch before it finds one that fits.
RUN { [ "$CUDA" = 12 ] || [ "$CUDA" = 13 ] || { echo "CUDA must be 12 or 13" >&2; exit 2; }; } \
    && python3 -m venv --upgrade-deps /opt/tilestream \
    && /opt/tilestream/bin/pip install --no-cache-dir "/src[cuda${CUDA}${EXTRAS:+,$EXTRAS}]" \
    && install -d -m 1777 /cache /data

# Numba, CuPy, Triton, Hugging Face and tilestream all keep their caches under HOME.
# USER stands in for the passwd entry that an arbitrary uid lacks.
ENV PATH=/opt/tilestream/bin:$PATH \
    HOME=/cache \
    USER=tilestream
# Volumes stay writable under --read-only.
VOLUME ["/cache", "/tmp"]

USER 1000:1000
WORKDIR /data
ENTRYPOINT ["tilestream"]
CMD ["--help"]
