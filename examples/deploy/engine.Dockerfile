# jitattn and a model's kernels, added to an engine's own image. From a jitattn checkout, with no GPU:
#   jitattn shapes --model MODEL --tp 2 > shapes.yaml
#   docker build -f examples/deploy/engine.Dockerfile --build-arg SHAPES=shapes.yaml -t serve .
# For SGLang, add --build-arg ENGINE=lmsysorg/sglang:v1.0.1. The image's entry point stays as it is.

ARG ENGINE=vllm/vllm-openai:v0.36.0
FROM $ENGINE
ARG SHAPES=examples/llm.yaml
ARG ARCH=sm90
COPY . /opt/source
RUN python3 -m pip install --no-cache-dir /opt/source
COPY $SHAPES /opt/shapes.yaml
RUN jitattn warmup --shapes /opt/shapes.yaml --arch $ARCH --cache-dir /opt/kernels
ENV JITATTN_CACHE_LAYERS=/opt/kernels
ENV JITATTN_ON_MISS=error
RUN jitattn check --shapes /opt/shapes.yaml --arch $ARCH
