# The default image is NVIDIA's Triton, for GPUs. docs/containers.md also builds a small one for CPUs.
ARG TRITON_TAG=26.07-py3
ARG BASE=nvcr.io/nvidia/tritonserver:${TRITON_TAG}
# hadolint ignore=DL3006
FROM ${BASE}

# NVIDIA's images point Python and pip at their own packages and versions, which would hide ours.
# An image cannot unset a variable, but both take an empty one as unset.
ENV PYTHONPATH="" PYTHONHOME="" PIP_CONSTRAINT="" PIP_NO_BUILD_ISOLATION="" PIP_CONFIG_FILE=/dev/null
# Some also list their own torch or CUDA here, which would win over our torch's libraries.
# Keep the folders of the driver, and of the HPC-X libraries that Triton's PyTorch backend needs.
ENV LD_LIBRARY_PATH=/opt/hpcx/ucc/lib:/opt/hpcx/ucx/lib:/usr/local/cuda/compat/lib:/usr/local/nvidia/lib:/usr/local/nvidia/lib64
# Some give the Triton language their ptxas. It uses its own if this names no file, and fails if this is empty.
ENV TRITON_PTXAS_PATH=/nonexistent

# gcc and the headers compile the CUDA kernels' launcher and the CPU kernels at the first start.
# Their versions follow the base image's distribution.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates gcc libc6-dev python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

# Triton's Python backend finds its packages through the first python3 on PATH.
ENV PATH=/opt/triton-lm/venv/bin:${PATH}
WORKDIR /opt/triton-lm
COPY pyproject.toml constraints.txt ./
# pip reads these. A base with no tritonserver gets the one in the extra `server`.
ARG PIP_INDEX_URL
ARG PIP_EXTRA_INDEX_URL
ARG PIP_FIND_LINKS
ARG PIP_CERT
RUN --mount=type=secret,id=pip-cert \
    python3 -m venv venv \
    && python3 -c "import shutil, tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; e = p['optional-dependencies']; print(*p['dependencies'], *e['openai'], *([] if shutil.which('tritonserver') else e['server']), sep='\n')" > requirements.txt \
    && venv/bin/pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt

COPY README.md LICENSE ./
COPY backend_src backend_src
RUN --mount=type=secret,id=pip-cert venv/bin/pip install --no-cache-dir --no-deps .
# A base that still hides one of our libraries, or lacks this Python's headers, fails here and not at the first start.
RUN python3 -c "import triton_lm.gateway.app, triton_lm.loading.loader" \
    && test -e "$(python3 -c "import sysconfig; print(sysconfig.get_path('include'))")/Python.h"

# NVIDIA's entry point sets up driver compatibility, and then runs its arguments. So does `env`.
RUN useradd --uid 10001 --home-dir /cache lm \
    && install --directory --mode 1777 /cache \
    && mkdir --parents /models /opt/nvidia \
    && { test -e /opt/nvidia/nvidia_entrypoint.sh || ln --symbolic /usr/bin/env /opt/nvidia/nvidia_entrypoint.sh; }
USER 10001
WORKDIR /cache
# With HOME and USER set, --user can be any number, even one that has no account.
ENV HOME=/cache USER=lm HF_HOME=/cache/huggingface XDG_CACHE_HOME=/cache TRITON_CACHE_DIR=/cache/triton
# `serve` writes Triton's and the gateway's addresses here, so that `health` finds both.
ENV TRITON_LM_URL_FILE=/tmp/triton-lm-url
VOLUME /cache

# Triton's HTTP, gRPC and metrics, and the OpenAI gateway. With a key, the first three stay on loopback.
EXPOSE 8000 8001 8002 8080
HEALTHCHECK --start-period=30m --interval=30s --timeout=20s CMD ["triton-lm", "health"]
ENTRYPOINT ["/opt/nvidia/nvidia_entrypoint.sh", "triton-lm", "serve", "--host", "0.0.0.0", "--openai-port", "8080"]
CMD ["--model-repository", "/models"]
