# Build from the repository's root, with --target server or --target learner.

FROM python:3.11-slim-bookworm AS base
ENV PYTHONUNBUFFERED=1
# A new named volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home --uid 10001 --user-group replaysvc \
    && install -d -o replaysvc -g replaysvc /data /logs
WORKDIR /src
COPY constraints.txt ./

FROM base AS server
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt ".[archive]"
USER 10001:10001
WORKDIR /data
ENV REPLAYSVC_STORE=/data
VOLUME /data
EXPOSE 8765
# http.client, unlike urllib, ignores the proxy variables that Docker may pass in.
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["python", "-c", \
    "import http.client, sys; c = http.client.HTTPConnection('127.0.0.1', 8765, timeout=4); c.request('GET', '/healthz'); sys.exit(c.getresponse().status != 200)"]
# No shell stands in between, so SIGTERM reaches the server.
ENTRYPOINT ["replaysvc"]
CMD ["serve", "--host", "0.0.0.0"]

FROM base AS learner
# torch.compile builds C for a GPU's kernel launchers, and C++ for a CPU's kernels.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc g++ libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# torch is several gigabytes, so it has a layer that a change to the source does not rebuild.
RUN pip install --no-cache-dir --constraint constraints.txt torch
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt ".[train]"
USER 10001:10001
WORKDIR /logs
VOLUME /logs
ENTRYPOINT ["replaysvc"]
CMD ["train", "--logdir", "/logs"]
