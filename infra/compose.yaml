# The `local` environment and its watcher, kept running on one Linux machine:
#   OWNER=$(id -u):$(id -g) docker compose -f infra/compose.yaml up -d
# They share the project's folder and the host's loopback, so `vlops` on the host works as before.
name: vlops

x-vlops: &vlops
  image: vlops:0.1.0
  user: ${OWNER:?Set OWNER to the uid:gid that owns the project}
  init: true
  restart: unless-stopped
  network_mode: host
  shm_size: 2gb
  working_dir: /project
  volumes: ["..:/project"]
  environment: {USER: vlops, HOME: /tmp, VLOPS_LEDGER: null}

services:
  serve:
    <<: *vlops
    command: [vlops, serve]
  watch:
    <<: *vlops
    command: [vlops, watch]
    depends_on: [serve]
