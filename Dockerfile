# The operator's image, which also serves the webhook.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
COPY pyproject.toml constraints.txt README.md /src/
COPY operator /src/operator
COPY tuner_image/moetune /src/tuner_image/moetune
COPY vllm_plugin /src/vllm_plugin
# Behind a private CA, pass its bundle as the build secret `ca`.
RUN --mount=type=secret,id=ca \
    if [ -s /run/secrets/ca ]; then export PIP_CERT=/run/secrets/ca; fi \
    && python3 -m venv /opt/moetune \
    && /opt/moetune/bin/pip install --quiet --no-cache-dir --constraint /src/constraints.txt '/src[operator]'

FROM ${BASE}
COPY --from=build /opt/moetune /opt/moetune
USER 65532:65532
ENV HOME=/tmp PYTHONUNBUFFERED=1
ENTRYPOINT ["/opt/moetune/bin/moetune-operator"]
CMD ["controller"]
