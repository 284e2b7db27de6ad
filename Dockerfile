ARG TRITON_TAG=26.07-py3
FROM nvcr.io/nvidia/tritonserver:${TRITON_TAG}

# gcc and the headers compile the attention kernel and the CPU kernels at the first start.
# Their versions follow the base image's distribution, which TRITON_TAG chooses.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

# Triton's Python backend finds its packages through the first python3 on PATH.
ENV PATH=/opt/triton-lm/venv/bin:${PATH}
WORKDIR /opt/triton-lm
COPY pyproject.toml constraints.txt ./
RUN python3 -m venv venv \
    && python3 -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; print(*p['dependencies'], *p['optional-dependencies']['openai'], sep='\n')" > requirements.txt \
    && venv/bin/pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt

COPY README.md LICENSE ./
COPY backend_src backend_src
RUN venv/bin/pip install --no-cache-dir --no-deps .

RUN useradd --create-home --uid 10001 lm && install --directory --owner lm /cache /models
USER 10001
WORKDIR /home/lm
ENV HF_HOME=/cache/huggingface XDG_CACHE_HOME=/cache TRITON_CACHE_DIR=/cache/triton
VOLUME /cache

# Triton's HTTP, gRPC and metrics, and the OpenAI gateway.
EXPOSE 8000 8001 8002 8080
HEALTHCHECK --start-period=30m --interval=30s --timeout=20s CMD ["triton-lm", "health"]
ENTRYPOINT ["triton-lm", "serve", "--host", "0.0.0.0", "--openai-port", "8080"]
CMD ["--model-repository", "/models"]
