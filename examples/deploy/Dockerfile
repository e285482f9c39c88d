# From the root of a jitattn checkout, on a machine that needs no GPU:
#   docker build -f examples/deploy/Dockerfile --build-arg SHAPES=examples/shapes.yaml -t serve .

FROM python:3.12 AS build
ARG SHAPES=examples/shapes.yaml
COPY . /opt/source
RUN pip wheel --no-deps --wheel-dir /opt/wheels /opt/source
RUN pip install /opt/wheels/jitattn-*.whl
COPY $SHAPES /opt/shapes.yaml
RUN jitattn warmup --shapes /opt/shapes.yaml --cache-dir /opt/kernels

# This stage has neither the CuTe DSL nor a C compiler.
FROM python:3.12-slim AS serve
COPY examples/deploy/requirements-serving.txt /opt/requirements.txt
RUN pip install --no-cache-dir -r /opt/requirements.txt
COPY --from=build /opt/wheels /opt/wheels
RUN pip install --no-cache-dir --no-deps /opt/wheels/jitattn-*.whl
COPY --from=build /opt/shapes.yaml /opt/shapes.yaml
COPY --from=build /opt/kernels /opt/kernels
ENV JITATTN_CACHE_LAYERS=/opt/kernels
ENV JITATTN_ON_MISS=error
RUN jitattn check --shapes /opt/shapes.yaml
CMD ["jitattn", "doctor"]
