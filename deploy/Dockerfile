# Build it from the repository's root: docker build --file deploy/Dockerfile --tag rayflow .
FROM python:3.12-slim-bookworm

# git and ssh are for bundles, and tini reaps what tasks leave behind.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends git openssh-client tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 rayflow

COPY pyproject.toml README.md LICENSE /source/
COPY rayflow /source/rayflow
COPY dags /source/dags
# Or gcs or azure, for the storage.
ARG EXTRAS=s3
# Images that share a cluster need the same Ray, whenever each is built.
ARG RAY_VERSION=2.61.0
RUN pip install --no-cache-dir "/source[${EXTRAS}]" "ray==${RAY_VERSION}" && rm -rf /source

USER 1000
WORKDIR /home/rayflow
RUN mkdir .rayflow
EXPOSE 8080
ENTRYPOINT ["tini", "--"]
CMD ["rayflow", "standalone"]
