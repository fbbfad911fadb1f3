#!/usr/bin/env bash
# Run the scheduler, Prometheus and, if installed, a Pushgateway on this host's loopback, until
# Ctrl-C. The scheduler brings up Ray whenever a run has work, unless RAY_ADDRESS names a cluster.
#
#     deploy/local.sh JOB.yaml...
set -euo pipefail

: "${SCHEDULER_PORT:=9464}" "${PROMETHEUS_PORT:=9090}" "${PUSHGATEWAY_PORT:=9091}"
: "${SCRAPE_INTERVAL:=15s}" "${DATA:=${XDG_STATE_HOME:-$HOME/.local/state}/graphmill}"
here=$(dirname "${BASH_SOURCE[0]}")

if [ $# -eq 0 ]; then
    echo "usage: $0 JOB.yaml..." >&2
    exit 2
fi
for program in graphmill prometheus; do
    if ! command -v "$program" > /dev/null; then
        echo "$0: $program is not on PATH" >&2
        exit 2
    fi
done
gateway=$(command -v pushgateway || command -v prometheus-pushgateway || true)

mkdir -p "$DATA"
cp "$here/prometheus/alerts.yml" "$DATA/"
edits=(
    -e "s/scheduler:9464/127.0.0.1:$SCHEDULER_PORT/"
    -e "s/pushgateway:9091/127.0.0.1:$PUSHGATEWAY_PORT/"
    -e "s/15s/$SCRAPE_INTERVAL/"
)
[ -n "$gateway" ] || edits+=(-e '/job_name: pushgateway/,$d')
sed "${edits[@]}" "$here/prometheus/prometheus.yml" > "$DATA/prometheus.yml"

started=()
trap 'kill "${started[@]}" 2> /dev/null || true; wait' EXIT
trap 'exit 0' INT TERM

prometheus --config.file="$DATA/prometheus.yml" --storage.tsdb.path="$DATA/prometheus" \
    --web.listen-address="127.0.0.1:$PROMETHEUS_PORT" --log.level=warn &
started+=($!)
if [ -n "$gateway" ]; then
    "$gateway" --persistence.file="$DATA/pushgateway" \
        --web.listen-address="127.0.0.1:$PUSHGATEWAY_PORT" --log.level=warn &
    started+=($!)
fi
echo "Prometheus: http://127.0.0.1:$PROMETHEUS_PORT" >&2

# Only the scheduler is waited for: a monitoring outage must not stop the runs.
graphmill schedule --listen "$SCHEDULER_PORT" "$@" &
started+=($!)
wait $!
