# docs/production.md says how to run it.
ARG PYTHON_VERSION=3.14
FROM python:${PYTHON_VERSION}-slim AS build
# PyPI's torch brings CUDA. For a small CPU image, give PyTorch's CPU index here.
ARG TORCH_INDEX=""
RUN python -m venv /opt/resect
COPY constraints.txt /source/
RUN /opt/resect/bin/pip install --no-cache-dir --no-deps --constraint /source/constraints.txt ${TORCH_INDEX:+--index-url $TORCH_INDEX} torch
COPY . /source
RUN /opt/resect/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[server,hindsight]"

FROM python:${PYTHON_VERSION}-slim
RUN useradd --system --uid 10001 --home-dir /var/cache/resect resect \
    && install --directory --owner resect --mode 700 /var/lib/resect /var/cache/resect
COPY --from=build /opt/resect /opt/resect
ENV PATH=/opt/resect/bin:$PATH \
    RESECT_STATE_DIR=/var/lib/resect \
    RESECT_CACHE_DIR=/var/cache/resect \
    HF_HOME=/var/cache/resect/huggingface
USER 10001
VOLUME ["/var/lib/resect", "/var/cache/resect"]
EXPOSE 50051
ENTRYPOINT ["resectd"]
