# The control plane. It has no torch: the lock only fixes the versions of what the server needs.
#   docker compose up --build
# BASE is Debian 12 with Python 3.12 in /usr/local.
ARG BASE=python:3.12.13-slim-bookworm
FROM $BASE

WORKDIR /usr/src/flash
COPY pyproject.toml README.md requirements/cpu.txt ./
COPY flash flash
RUN pip install --no-cache-dir --constraint cpu.txt ".[kubernetes,postgres,s3]" \
    && useradd --uid 10001 --create-home flash \
    && install -d -o flash -g flash -m 700 /var/lib/flash

USER 10001
ENV FLASH_DATA_DIR=/var/lib/flash
WORKDIR /var/lib/flash
VOLUME /var/lib/flash
EXPOSE 8080
HEALTHCHECK --start-period=30s \
    CMD ["python", "-c", "import httpx; httpx.get('http://127.0.0.1:8080/v1/health', trust_env=False).raise_for_status()"]
CMD ["flash-server", "--host", "0.0.0.0", "--port", "8080"]
