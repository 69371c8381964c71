# From the repository's root: docker build --platform=linux/amd64 -f launch/Dockerfile -t IMAGE .
FROM python:3.12-slim-bookworm

# git applies tasks' patches.
RUN apt-get update \
    && apt-get install -y --no-install-recommends bubblewrap git tini \
    && rm -rf /var/lib/apt/lists/*

# Not under /usr, much of which sandboxes can read.
WORKDIR /opt/swe17
COPY pyproject.toml README.md ./
COPY swe17_jax swe17_jax
RUN pip install --no-cache-dir '.[kubernetes,swebench]' 'jax[tpu]'
COPY launch/*.flags launch/start.sh launch/

ENV PYTHONUNBUFFERED=1
# tini passes signals on, and reaps what a killed sandbox leaves behind.
ENTRYPOINT ["tini", "--", "bash", "/opt/swe17/launch/start.sh"]
