# There are three targets. `serve`, the default, serves on a CPU and has no torch. `serve-gpu`
# serves on CUDA. `calibrate` runs the offline commands, such as calibration and audits.
# docs/operating.md says how to run each.

FROM python:3.11-slim-bookworm AS source
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY guard guard
COPY calibration calibration

FROM source AS build-serve
RUN python -m venv /opt/guard \
    && /opt/guard/bin/pip install --no-cache-dir --constraint constraints.txt '.[cpu]'

FROM source AS build-calibrate
# The default torch is a CUDA build of several GB. Set this to an index that has the CPU build, and
# the image is far smaller.
ARG PIP_EXTRA_INDEX_URL
RUN python -m venv /opt/guard \
    && /opt/guard/bin/pip install --no-cache-dir --constraint constraints.txt '.[cpu,boosters,hf]'

# ONNX Runtime's GPU wheel needs CUDA 13 and cuDNN 9.
FROM nvidia/cuda:13.0.0-cudnn-runtime-ubuntu24.04 AS cuda
# Ubuntu removes a package's version once it publishes a fix, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3 python3-venv \
    && rm -rf /var/lib/apt/lists/*

FROM cuda AS build-serve-gpu
WORKDIR /src
COPY --from=source /src .
RUN python3 -m venv /opt/guard \
    && /opt/guard/bin/pip install --no-cache-dir --constraint constraints.txt '.[gpu]'

FROM cuda AS serve-gpu
COPY --from=build-serve-gpu /opt/guard /opt/guard
RUN install -d -m 700 -o 10001 -g 10001 /capture /review
ENV PATH=/opt/guard/bin:$PATH GUARD_HOST=0.0.0.0 GUARD_DEVICE=cuda
USER 10001:10001
EXPOSE 8000 8001 8002
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s \
    CMD ["python", "-m", "guard.server.health_check"]
ENTRYPOINT ["guard"]
CMD ["serve", "/bundles/model"]

FROM python:3.11-slim-bookworm AS runtime
# A new named volume takes its owner from the folder that it is mounted on.
RUN install -d -m 700 -o 10001 -g 10001 /capture /review
ENV PATH=/opt/guard/bin:$PATH
USER 10001:10001
ENTRYPOINT ["guard"]

FROM runtime AS calibrate
COPY --from=build-calibrate /opt/guard /opt/guard
# matplotlib and torch look for a home and a user name, and user 10001 has neither.
ENV HOME=/tmp USER=guard
WORKDIR /work
# A container's first process ignores any signal for which it has no handler. These commands handle
# SIGINT, so stopping the container acts as Ctrl-C does.
STOPSIGNAL SIGINT
CMD ["--help"]

FROM runtime AS serve
COPY --from=build-serve /opt/guard /opt/guard
ENV GUARD_HOST=0.0.0.0
EXPOSE 8000 8001 8002
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python", "-m", "guard.server.health_check"]
CMD ["serve", "/bundles/model"]
