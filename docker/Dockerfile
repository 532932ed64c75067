# The one recipe for every stack, on a CUDA base or a CPU base. `python -m runner build` drives it: docs/images.md.
#
# The context holds the lock's packages, already installed, in three folders. So a build needs no package index, and
# no token or certificate can end up in a layer.

ARG BASE
FROM ${BASE} AS base
USER root
# A bare base, such as nvidia/cuda, gets Python and what DeepSpeed's ops compile with.
RUN command -v python || command -v python3 || { \
      apt-get update \
      && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
           python3 python3-dev g++ libaio-dev \
      && rm -rf /var/lib/apt/lists/*; }

FROM base AS stack
# Without libibverbs and its providers, NCCL falls back to sockets. A base that cannot get them still serves where there
# is no RDMA, and `doctor` fails it where there is.
RUN ldconfig -p | grep -q 'libibverbs\.so\.1' || { \
      apt-get update -o Acquire::Retries=0 \
      && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends libibverbs1 ibverbs-providers \
      && rm -rf /var/lib/apt/lists/*; } \
    || echo "The image has no libibverbs"
ARG PYTHON
ARG STACK
RUN "${PYTHON}" -m venv --without-pip "${STACK}"
ENV PATH="${STACK}/bin:${PATH}" \
    QUALIFY_PREBUILT_OPS="${STACK}/ops" \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

# An image is read-only when it runs, so each layer's bytecode is compiled here. Packages ship files that do not
# compile, such as templates, which is no error. Their own tests are never imported.
# torch and the CUDA libraries:
COPY heavy/ ${STACK}/
RUN python -m compileall -qq -j 0 -x /tests/ "${STACK}/lib" || true
# What the stacks of a run agree on:
COPY common/ ${STACK}/
RUN python -m compileall -qq -j 0 -x /tests/ "${STACK}/lib" || true
# What they differ in:
COPY changing/ ${STACK}/
RUN python -m compileall -qq -j 0 -x /tests/ "${STACK}/lib" || true

# The ops that the sweep needs. One that cannot be built here, for want of a GPU perhaps, is built on a node later.
ARG OPS
RUN mkdir -p "${QUALIFY_PREBUILT_OPS}" \
    && grep -m 1 -E '^(flags|Features)' /proc/cpuinfo > "${QUALIFY_PREBUILT_OPS}/cpuinfo"; \
    for op in ${OPS}; do \
      TORCH_EXTENSIONS_DIR="${QUALIFY_PREBUILT_OPS}" python -c \
        'import sys, deepspeed; deepspeed.get_accelerator().create_op_builder(sys.argv[1]).load()' "${op}" \
        || echo "${op} is left to be built on a node"; \
    done
