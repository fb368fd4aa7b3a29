# One recipe for every role. Without an EXTRA it holds the parser, the gateway and the echo engine.
ARG BASE_IMAGE=python:3.12-slim-bookworm
FROM ${BASE_IMAGE}

ENV PATH=/opt/unspool/bin:$PATH \
    PIP_NO_CACHE_DIR=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    HF_HOME=/models \
    VLLM_CACHE_ROOT=/models/vllm \
    HF_HUB_DISABLE_TELEMETRY=1 \
    VLLM_NO_USAGE_STATS=1 \
    DO_NOT_TRACK=1

# System packages show through, so that a base image can bring its own vLLM.
RUN python3 -m venv --system-site-packages /opt/unspool \
    && useradd --uid 10001 --create-home unspool \
    && install -d -o unspool /models

# Dependencies come first, so that a change to the source does not install them again.
# vLLM pins versions of its own, so it is spared the constraints. If the base image has it, it is
# left out, or pip would undo the versions that the image has chosen against those pins.
# Gateways and parsers need `otel` for traces. Generators send none, so vLLM's image is spared it.
ARG EXTRA=
ARG PIP_EXTRA_INDEX_URL=
COPY pyproject.toml constraints.txt /src/
RUN cd /src \
    && python -c "import importlib.util, tomllib; \
project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
extra = project['optional-dependencies']['$EXTRA'] if '$EXTRA' else []; \
extra = [] if '$EXTRA' == 'vllm' and importlib.util.find_spec('vllm') else extra; \
otel = [] if '$EXTRA' == 'vllm' else project['optional-dependencies']['otel']; \
print(*project['dependencies'], *extra, *otel, sep='\n')" > requirements.txt \
    && pip install -r requirements.txt $([ "$EXTRA" = vllm ] || echo -c constraints.txt)

COPY . /src/
RUN pip install --no-deps /src

# Plug-ins come after unspool, so that they can depend on it.
RUN cd /src/plugins \
    && if grep -q '^ *[^# ]' requirements.txt; then \
        pip install -r requirements.txt $([ "$EXTRA" = vllm ] || echo -c ../constraints.txt); \
    fi

USER 10001
WORKDIR /home/unspool
ENTRYPOINT ["unspool"]
CMD ["--help"]
