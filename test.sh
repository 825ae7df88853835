#!/usr/bin/env bash
# Runs every test: Rust's, then stock clients against the real binary. Installs what they need.
# With arguments, runs only pytest and passes them on: ./test.sh -k "selector and amqp-to-stomp"
set -euo pipefail
cd "$(dirname "$0")"

step() { printf '\n== %s\n' "$*"; }

missing=0
need() {
    command -v "$1" >/dev/null || { echo "test.sh needs $1: install $2" >&2; missing=1; }
}
need cargo "Rust 1.95 or later"
need python3 "Python 3.11 or later, with venv and its C headers"
need cc "a C compiler, which python-qpid-proton is built with"
need node "Node.js 20 or later"
need npm "npm, which comes with Node.js"
need javac "a JDK, 17 or later"
need mvn "Maven 3.6.3 or later"
need go "Go 1.25 or later"
need strace "strace, which shows when the broker syncs"
need unshare "util-linux, whose unshare and nsenter give a test a small disk to fill"
need ip "iproute2, which gives a test a network of its own"
need openssl "OpenSSL 3, which makes the tests' certificates"
need micromamba "micromamba, which fetches RabbitMQ, Helm, Prometheus and parts of Kubernetes"

# As root on Debian, it installs the package itself.
need_package() {
    if ! command -v "$1" >/dev/null && [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
        step "Installing $2"
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$2" >/dev/null
    else
        need "$1" "$3"
    fi
}
[ -n "${CHROMIUM:-}" ] || command -v chromium-browser google-chrome >/dev/null ||
    need_package chromium chromium "Chromium, or name one in CHROMIUM"
[ -n "${FIREFOX:-}" ] || command -v firefox >/dev/null ||
    need_package firefox-esr firefox-esr "Firefox, or name one in FIREFOX"
compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null ||
    need_package initdb postgresql "PostgreSQL 14 or later, which the tests start themselves"
# Debian puts these in /usr/sbin, which only root has on its PATH.
PATH="$PATH:/usr/sbin"
need_package pgbouncer pgbouncer "PgBouncer, a connection pooler that the broker must refuse"
need_package haproxy haproxy "HAProxy, which the tests put in front of PostgreSQL and the console"
need_package slapd slapd "OpenLDAP's slapd, against which logins are tested"
need_package promtool prometheus "promtool, which tests the alert rules"
need_package mkfs.xfs xfsprogs "xfsprogs, which makes a file system with large sectors"
need_package faketime faketime "libfaketime, with which the tests step the wall clock"
ruby -rstomp -e '' 2>/dev/null || need_package ruby-stomp ruby-stomp "Ruby and its stomp gem"
need_package php php-cli "PHP 8 or later"
php --ri stomp >/dev/null 2>&1 || need_package php-stomp php-stomp "PHP's stomp extension"
[ "$missing" = 0 ] || exit 1

# A copy of each list, made once it is installed, says whether there is anything to do.
step "Installing the clients"
if ! cmp -s interop-tests/requirements.txt .venv/installed; then
    python3 -m venv .venv
    .venv/bin/pip install --quiet --disable-pip-version-check -r interop-tests/requirements.txt
    cp interop-tests/requirements.txt .venv/installed
fi
if ! cmp -s interop-tests/django_app/requirements.txt .venv/django/installed; then
    rm -rf .venv/django
    .venv/bin/pip install --quiet --disable-pip-version-check --no-warn-conflicts \
        --target .venv/django -r interop-tests/django_app/requirements.txt
    cp interop-tests/django_app/requirements.txt .venv/django/installed
fi
if ! cmp -s package-lock.json node_modules/.installed; then
    npm ci --no-audit --no-fund
    cp package-lock.json node_modules/.installed
fi
mvn -q -B -f interop-tests/java/pom.xml compile
go build -C interop-tests/go -buildvcs=false -o target/driver .

# With the tests, so that cargo picks the same features as `cargo test` and builds only once.
step "Building"
cargo build --workspace --bins --tests
FERRYMQ_BIN="$(cd "${CARGO_TARGET_DIR:-target}" && pwd)/debug/ferrymq"
export FERRYMQ_BIN

# The tests mostly wait, for the disk or for a peer, so more workers than cores still pays.
pytest=(.venv/bin/pytest interop-tests -q -rfEs -n 4 --dist loadgroup)
if [ $# -gt 0 ]; then
    exec "${pytest[@]}" "$@"
fi

step "Rust tests"
cargo test --workspace

step "Stock clients"
"${pytest[@]}"

step "Qpid JMS and Spring"
mvn -q -B -f interop-tests/jms/pom.xml test

step "ActiveMQ's clients, Spring Boot and Camel"
interop-tests/activemq/run

step "All tests passed"
