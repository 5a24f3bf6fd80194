# docker build --tag megatrain .                    NVIDIA's PyTorch, with NCCL and apex
# docker build --tag megatrain-cpu --target cpu .   a slim image for CPUs
ARG CUDA_IMAGE=nvcr.io/nvidia/pytorch:26.07-py3
ARG CPU_IMAGE=python:3.12-slim-bookworm

FROM ${CPU_IMAGE} AS cpu
ARG EXTRAS=transformers,tensorboard
RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu torch==2.13.0
WORKDIR /opt/megatrain
COPY setup.cfg pyproject.toml README.md ./
COPY megatrain megatrain
RUN pip install --no-cache-dir ".[${EXTRAS}]"
COPY runner/entrypoint /usr/local/bin/megatrain-entrypoint
WORKDIR /workspace
ENTRYPOINT ["megatrain-entrypoint"]

FROM ${CUDA_IMAGE} AS cuda
ARG EXTRAS=transformers,tensorboard
# NVIDIA's image turns TF32 on for float32 products. That is for training.tf32 to decide.
ENV TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=0
WORKDIR /opt/megatrain
COPY setup.cfg pyproject.toml README.md ./
COPY megatrain megatrain
# The image's apex is built for its own torch, so the build fails rather than replace that.
RUN python -c "from importlib.metadata import version; print('torch==' + version('torch'))" >torch.txt \
    && pip install --no-cache-dir --constraint torch.txt ".[${EXTRAS}]"
COPY runner/entrypoint /usr/local/bin/megatrain-entrypoint
WORKDIR /workspace
# NVIDIA's own entry point comes first: it sets up CUDA for hosts with an older driver.
ENTRYPOINT ["/opt/nvidia/nvidia_entrypoint.sh", "megatrain-entrypoint"]
