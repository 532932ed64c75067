# The runner itself, for k8s/nightly.yaml. From the top of a clone:
#
#   docker build --file docker/controller.Dockerfile --tag registry.example.org/my-team/qualify .

ARG BASE=python:3.12-bookworm
FROM ${BASE}
COPY pyproject.toml README.md /source/
COPY conf/ /source/conf/
COPY docker/Dockerfile /source/docker/
COPY runner/ /source/runner/
RUN python3 -m venv /opt/qualify && /opt/qualify/bin/pip install --no-cache-dir /source && rm -r /source
USER 65532
ENTRYPOINT ["/opt/qualify/bin/qualify"]
