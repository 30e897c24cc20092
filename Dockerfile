# The supported GPU stack, as an image for Pyxis. docs/gpu-stack.md says how to build and use it.
# CUDA's libraries come with torch, the driver from the node, and Python.h with this base.
FROM python:3.11-slim-bookworm

# Triton builds a C module at its first launch, and NCCL reaches InfiniBand through libibverbs.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/kimi-launch
RUN pip install --no-cache-dir '/opt/kimi-launch[gpu]' \
    && flashinfer download-kernels \
    && rm -rf /root/.cache

# With these, Enroot and Docker mount the node's GPUs and driver.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
