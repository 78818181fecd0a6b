# From the repository's root: docker build -f deploy/Dockerfile -t streamsgd:0.1.0 .

FROM python:3.14-slim AS build
WORKDIR /src
COPY pyproject.toml README.md ./
COPY streamsgd streamsgd
COPY producer producer
RUN python -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir .

FROM python:3.14-slim
RUN useradd --uid 10001 --create-home streamsgd \
    && install -d -o streamsgd -g streamsgd /var/cache/numba
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH \
    NUMBA_CACHE_DIR=/var/cache/numba \
    PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /home/streamsgd
COPY deploy/sample.py deploy/warm.sh ./
RUN sh warm.sh
EXPOSE 8000 9100
ENTRYPOINT ["streamsgd"]
CMD ["--help"]
