#!/usr/bin/env bash
# Run the files of deploy/ for real. It takes minutes, so CI does not. Needs root on Debian.
#
#     tests/deploy/try.sh FOLDER image service kubernetes
#
# FOLDER keeps the base system and the image between calls. `python` must have Graphmill.
#   image       needs debootstrap and buildah
#   service     needs the image, qemu-system-x86 and e2fsprogs
#   kubernetes  needs etcd, kube-apiserver and kubectl, and KubeRay's source tree in $KUBERAY
# Only the installation of packages reaches the network.
set -euo pipefail
self=$(realpath "$0")
work=$(realpath -m "$1") && shift
mkdir -p "$work"
cd "$(dirname "$self")/../.."

# A chroot in namespaces of its own needs no container runtime and no control groups.
export BUILDAH_ISOLATION=chroot
buildah() { command buildah --root "$work/images" --runroot "$work/run" "$@"; }
offline() { unshare --net bash -c 'ip link set lo up && exec "$@"' offline "$@"; }

save_model() {
    mkdir -p "$1"
    python -c 'import onnx, sys; from tests.jobs.fleet import tiny_model as m; onnx.save(m(1), sys.argv[1])' \
        "$1/m.onnx"
    chmod -R a+rX "$1"
}

# Stands in for python:3.11-slim. Its Python lies where the systemd unit expects Graphmill.
make_base() {
    [ -d "$work/base" ] || debootstrap --variant=minbase \
        --include=python3,python3-venv,ca-certificates bookworm "$work/base"
    local base certificates=/etc/ssl/certs/ca-certificates.crt
    base=$(buildah from scratch)
    buildah copy --quiet "$base" "$work/base" /
    buildah copy --quiet "$base" "$certificates" /etc/ssl/host.crt  # for a proxy's certificate
    buildah config --env PATH=/opt/graphmill/bin:/usr/sbin:/usr/bin --env PIP_CERT=/etc/ssl/host.crt "$base"
    buildah run "$base" python3 -m venv /opt/graphmill
    buildah commit --quiet --rm "$base" base
}

image() {
    buildah images --quiet base > /dev/null 2>&1 || make_base
    buildah build --pull-never --from base --file deploy/Dockerfile --tag graphmill .
    save_model "$work/models"
    local container
    container=$(buildah from --pull-never graphmill)
    # The mounts of compose.yaml. Ray is private here, as it is for `docker run`.
    offline buildah --root "$work/images" --runroot "$work/run" run \
        --volume "$work/models:/models:ro" --volume "$PWD/deploy/jobs:/etc/graphmill:ro" \
        "$container" bash -exc '
            test "$(id -u)" = 1000
            graphmill run /etc/graphmill/nightly.yaml --executor ray
            graphmill verify /models/m.onnx /data/optimized/m.onnx
            test -s /data/report.html
            wget --version > /dev/null'
    buildah rm "$container"
}

# Boots the image with systemd and the unit as it is, in an emulated machine without a network.
service() {
    local container root
    container=$(buildah from --pull-never graphmill)
    buildah run --user root --env DEBIAN_FRONTEND=noninteractive "$container" sh -c \
        'apt-get update -qq && apt-get install -qq --no-install-recommends systemd udev linux-image-cloud-amd64' \
        > "$work/apt.log" 2>&1
    root=$(buildah mount "$container")
    save_model "$root/srv/models"
    install -D -m 644 deploy/systemd/graphmill.service "$root/etc/systemd/system/graphmill.service"
    install -D -m 644 /dev/stdin "$root/etc/graphmill/nightly.yaml" <<'END'
sources: /srv/models
output: /var/lib/graphmill/optimized
report: /var/lib/graphmill/report.html
schedule: "*/10 * * * * *"
END
    install -m 755 /dev/stdin "$root/check" <<'END'
#!/bin/bash -ex
trap 'journalctl --no-pager -u graphmill; systemctl poweroff --force' EXIT
systemctl start graphmill
timeout 1200 sh -c 'until test -s /var/lib/graphmill/report.html; do sleep 1; done'
test "$(stat -c %U /var/lib/graphmill/optimized/m.onnx)" = graphmill
wget -qO- http://127.0.0.1:9464/healthz
scheduler=$(systemctl show --value -p MainPID graphmill)
grep -q '^NoNewPrivs:.1' "/proc/$scheduler/status"
findmnt --task "$scheduler" --noheadings --output OPTIONS / | grep -q '^ro,'
systemctl stop graphmill
test "$(systemctl show --value -p Result graphmill)" = success
test "$(systemctl show --value -p NRestarts graphmill)" = 0
echo "The service" works
END
    install -m 644 /dev/stdin "$root/etc/systemd/system/check.service" <<'END'
[Service]
ExecStart=/check
StandardOutput=file:/dev/ttyS0
END
    cp "$root"/boot/vmlinuz-* "$work/kernel" && cp "$root"/boot/initrd.img-* "$work/initrd"
    rm -f "$work/disk" && mke2fs -q -t ext4 -d "$root" "$work/disk" 4G
    buildah rm "$container"
    timeout 1500 qemu-system-x86_64 -accel tcg -cpu max -m 4G -nic none -display none \
        -no-reboot -serial "file:$work/console.log" -kernel "$work/kernel" -initrd "$work/initrd" \
        -drive "file=$work/disk,format=raw,if=virtio" \
        -append 'root=/dev/vda rw panic=1 console=ttyS0 init=/lib/systemd/systemd systemd.unit=check.service'
    rm "$work/disk"
    cat "$work/console.log"
    grep -q "The service works" "$work/console.log"
}

kubernetes() { offline unshare --pid --fork --kill-child --mount-proc "$self" "$work" apply_manifests; }

# The servers end with this function's namespace. No operator or kubelet runs, so no pod starts.
apply_manifests() {
    local state=$work/kubernetes token
    rm -rf "$state" && mkdir "$state"
    token=$(openssl rand -hex 16)
    echo "$token,admin,admin,system:masters" > "$state/tokens"
    openssl genrsa -out "$state/key" 2048
    etcd --data-dir "$state/etcd" > "$state/etcd.log" 2>&1 &
    kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir "$state" \
        --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --endpoint-reconciler-type none \
        --token-auth-file "$state/tokens" --service-account-issuer test \
        --service-account-key-file "$state/key" --service-account-signing-key-file "$state/key" \
        > "$state/apiserver.log" 2>&1 &
    kubectl() {
        command kubectl --kubeconfig /dev/null --cache-dir "$state/cache" --token "$token" \
            --server https://127.0.0.1:6443 --certificate-authority "$state/apiserver.crt" "$@"
    }
    for _ in $(seq 120); do kubectl get namespace default > /dev/null 2>&1 && break || sleep 1; done
    kubectl apply --server-side --filename "${KUBERAY:?}/ray-operator/config/crd/bases"
    kubectl wait --for condition=established crd --all
    kubectl create serviceaccount default
    kubectl label namespace default pod-security.kubernetes.io/{enforce,warn}=restricted
    kubectl apply --validate=strict --warnings-as-errors --filename deploy/kubernetes
    kubectl create job --warnings-as-errors --from cronjob/graphmill-nightly now
    # The pods that the operator would make of the templates.
    for place in raycluster/graphmill:{headGroupSpec,'workerGroupSpecs[0]'}.template \
        rayjob/graphmill-once:submitterPodTemplate; do
        printf '{"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "pod-"}, "spec": %s}' \
            "$(kubectl get "${place%:*}" --output "jsonpath={.spec.${place#*:}.spec}")" |
            kubectl create --warnings-as-errors --filename -
    done
}

for part in "$@"; do
    "$part"
    echo "== $part: passed"
done
