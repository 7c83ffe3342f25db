# shellcheck shell=bash
# A scratch PostgreSQL and MinIO on loopback, for the tests and the benchmarks. Source lib.sh first.

need_servers() {
    need 'postgresql:/usr/lib/postgresql/*/bin/initdb' rclone:rclone curl:curl openssl:openssl python3:python3
    need_conda minio-server minio
}

free_port() {
    python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'
}

# PostgreSQL refuses to run as root.
postgres_tool() {
    local tools=(/usr/lib/postgresql/*/bin) user=()
    [ "$(id -u)" != 0 ] || user=(setpriv --reuid postgres --regid postgres --clear-groups)
    (cd / && "${user[@]}" "${tools[-1]}/$1" "${@:2}" > /dev/null)
}

stop_servers() {
    kill "$minio_pid" 2> /dev/null || true
    postgres_tool pg_ctl -D "$servers/postgres" -m immediate stop || true
    wait "$minio_pid" 2> /dev/null || true
    rm -rf "$servers"
}

# Exports SECTION_TEST_POSTGRES, and an rclone remote called `minio` that holds the bucket `section`.
start_servers() {
    servers=$(mktemp -d)
    chmod 755 "$servers"
    mkdir "$servers/postgres"
    [ "$(id -u)" != 0 ] || chown postgres "$servers/postgres"

    local port
    port=$(free_port)
    export RCLONE_CONFIG=/dev/null RCLONE_CONFIG_MINIO_TYPE=s3 RCLONE_CONFIG_MINIO_PROVIDER=Minio
    export RCLONE_CONFIG_MINIO_ENDPOINT=http://127.0.0.1:$port RCLONE_CONFIG_MINIO_REGION=us-east-1
    export RCLONE_CONFIG_MINIO_ACCESS_KEY_ID=KEYID$RANDOM$RANDOM RCLONE_CONFIG_MINIO_SECRET_ACCESS_KEY=SECRET$RANDOM$RANDOM
    unset AWS_CA_BUNDLE
    MINIO_ROOT_USER=$RCLONE_CONFIG_MINIO_ACCESS_KEY_ID MINIO_ROOT_PASSWORD=$RCLONE_CONFIG_MINIO_SECRET_ACCESS_KEY \
        MINIO_UPDATE=off MINIO_CALLHOME_ENABLE=off MINIO_BROWSER=off \
        "${target:?}/minio/bin/minio" server --address "127.0.0.1:$port" --certs-dir "$servers/certs" "$servers/minio" \
        > "$servers/minio.log" 2>&1 &
    minio_pid=$!
    trap stop_servers EXIT

    port=$(free_port)
    postgres_tool initdb -D "$servers/postgres" -U section -A trust -E UTF8 --no-sync
    postgres_tool pg_ctl -D "$servers/postgres" -l "$servers/postgres/log" -w start \
        -o "-c listen_addresses=127.0.0.1 -p $port -c unix_socket_directories= -c max_connections=400"
    export SECTION_TEST_POSTGRES=postgres://section@127.0.0.1:$port/postgres

    curl -sf --noproxy '*' --retry 60 --retry-delay 1 --retry-all-errors "$RCLONE_CONFIG_MINIO_ENDPOINT/minio/health/cluster"
    rclone -q mkdir minio:section
}
