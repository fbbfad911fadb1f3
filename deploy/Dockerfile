# From the project's root: docker build -f deploy/Dockerfile -t graphmill:0.3.0 .
# For extras, add for instance --build-arg EXTRAS=mlflow,samples
FROM python:3.11-slim

# KubeRay's probes may call wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /src/
COPY engine /src/engine
COPY plugins /src/plugins
COPY jobs /src/jobs
ARG EXTRAS
RUN pip install --no-cache-dir -c /src/constraints.txt "/src${EXTRAS:+[$EXTRAS]}" && rm -rf /src

# Only ray_bootstrap_config.yaml keeps Ray from probing the clouds' metadata addresses.
RUN useradd --uid 1000 --create-home graphmill \
    && echo '{}' > /home/graphmill/ray_bootstrap_config.yaml \
    && install -d -o graphmill -g graphmill /data
ENV ORT_DISABLE_TELEMETRY=1 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/ \
    PYTHONUNBUFFERED=1

USER 1000:1000
WORKDIR /data
CMD ["graphmill", "--help"]
