# From the repository's root:  docker build -f deploy/Dockerfile -t selfright .
# The kernels are built for every instruction set, so the image runs on any CPU of its architecture.

FROM python:3.12-bookworm AS build
WORKDIR /source
COPY pyproject.toml CMakeLists.txt README.md LICENSE ./
COPY csrc csrc
COPY src src
RUN python -m venv /opt/selfright && /opt/selfright/bin/pip install --no-cache-dir .

FROM python:3.12-slim-bookworm
COPY --from=build /opt/selfright /opt/selfright
RUN install -d -o 10001 -g 10001 /cache
USER 10001:10001
# Downloads and converted weights both go under /cache: keep it in a volume.
ENV PATH=/opt/selfright/bin:$PATH HOME=/cache
# Loopback would be the container's own. A variable holds even where a manifest sets the command.
ENV SELFRIGHT_HOST="*"
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --start-period=10m \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1:8000', timeout=5); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["selfright", "serve"]
CMD ["HuggingFaceTB/SmolLM2-360M-Instruct"]
