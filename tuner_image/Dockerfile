# The tuner's image. It holds no engine: the operator runs it to read a model's config, and as the
# init container that copies /opt/moetune into the engine's pod. Build from the repository's root.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
COPY pyproject.toml constraints.txt README.md /src/
COPY operator /src/operator
COPY tuner_image /src/tuner_image
COPY vllm_plugin /src/vllm_plugin
# Behind a private CA, pass its bundle as the build secret `ca`.
RUN --mount=type=secret,id=ca \
    if [ -s /run/secrets/ca ]; then export PIP_CERT=/run/secrets/ca SSL_CERT_FILE=/run/secrets/ca; fi \
    && python3 -m venv /tools \
    && /tools/bin/pip install --quiet --no-cache-dir --constraint /src/constraints.txt uv \
    && PATH=/tools/bin:$PATH python3 /src/tuner_image/build_payload.py /opt/moetune \
    && rm -rf /root/.cache

FROM ${BASE}
COPY --from=build /opt/moetune /opt/moetune
USER 65532:65532
ENV HOME=/tmp
ENTRYPOINT ["python3", "/opt/moetune/launch.py"]
