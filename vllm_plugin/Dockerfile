# The plugin's image, from which an init container copies it into a server's pod. Build from the
# repository's root.
ARG BASE=python:3.12-slim
ARG SMALL_BASE=busybox:1.37

FROM ${BASE} AS build
COPY tuner_image/moetune /src/tuner_image/moetune
COPY vllm_plugin /src/vllm_plugin
RUN cd /src/tuner_image && python3 -B -c \
    'import pathlib, moetune._base.plugin_folder as f; f.write_plugin(pathlib.Path("/plugin"))'

FROM ${SMALL_BASE}
COPY --from=build /plugin /opt/moetune/plugin
USER 65532:65532
