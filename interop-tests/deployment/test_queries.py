"""Runs the queries of the dashboard, the alerts and the KEDA example on real brokers' metrics."""

import json
import math
import re
import time
from contextlib import suppress

import yaml

from harness.api import call
from harness.broker import ROOT, Broker
from harness.client import TIMEOUT_SECONDS, wait_until
from harness.client_config import Certificate
from harness.prometheus import ALERTS, DASHBOARD, running_prometheus
from harness.secured import tls_settings

JOB = "messaging/ferrymq"
VARIABLES = {"$job": JOB, "$queue": ".*", "$__rate_interval": "1m"}

SETTINGS = """
[network]
node = "east"
peers = ["amqp://127.0.0.1:{port}"]

[[bridge]]
name = "exports"
direction = "out"
local = "exports"
url = "amqp://127.0.0.1:{port}"
"""


def expand(query: str) -> str:
    return re.sub(r"\$\w+", lambda variable: VARIABLES[variable[0]], query)


def post(broker, path: str, body: str | None = None):
    status, response = call(broker, "POST", path, body)
    assert status < 300, response
    return response


def check_dashboard(prometheus, leader):
    dashboard = json.loads(DASHBOARD.read_text())
    shown = {}
    for panel in dashboard["panels"]:
        for target in panel.get("targets", []):
            series = prometheus.query(expand(target["expr"]))
            assert series, f"{panel['title']} has no data for {target['expr']}"
            for labels, value in series:
                assert math.isfinite(value), target["expr"]
                for label in re.findall(r"\{\{(\w+)}}", target["legendFormat"]):
                    assert label in labels or label == "client_id", target["legendFormat"]
                legend = re.sub(
                    r"\{\{(\w+)}}",
                    lambda label, labels=labels: labels.get(label[1], ""),
                    target["legendFormat"],
                )
                shown[panel["title"], legend.strip()] = value

    expected = {
        ("Serving", ""): 1,
        ("Unreachable", ""): 0,
        ("Messages", ""): 6,
        ("Dead letters", ""): 1,
        ("Messages by state", "ready"): 4,
        ("Messages by state", "delayed"): 1,
        ("Messages by state", "unacknowledged"): 1,
        ("Deepest queues", "orders"): 4,
        ("Deepest subscriptions", "prices::audit"): 1,
        ("Active broker", leader.origin.removeprefix("http://")): 1,
        ("Links", "bridge exports"): 1,
        ("Links", "node west"): 1,
    }
    assert {key: shown.get(key) for key in expected} == expected
    assert 86400 < shown["Certificate", ""] <= 2 * 86400
    assert shown["Message rates", "enqueued"] > 0

    choices = {}
    for variable in dashboard["templating"]["list"][1:]:
        query = expand(variable["query"])
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", query).groups()
        choices[variable["name"]] = prometheus.api(f"label/{label}/values", **{"match[]": series})
    assert choices["job"] == [JOB, "west/ferrymq"]
    assert {"orders", "DLQ.orders"} <= set(choices["queue"])


def check_alerts(prometheus, expected: set[str]):
    """Checks which of the group's alerts fire, or have a condition that holds."""
    found = {labels["alertname"] for labels, _ in prometheus.query(f'ALERTS{{job="{JOB}"}}')}
    # The speed of the disk depends on the machine that runs the test.
    assert found - {"FerryMQSlowDisk"} == {f"FerryMQ{name}" for name in expected}
    for series in re.findall(r"\w+\{job=.*?}", ALERTS.read_text()):
        assert prometheus.query(series), f"no broker has {series}"


def eventually(check, *arguments):
    """Repeats a check until the scrapes have caught up with the brokers."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(AssertionError):
            return check(*arguments)
        time.sleep(0.2)
    return check(*arguments)


def test_the_queries_show_the_state_of_real_brokers(new_group, tmp_path):
    (tmp_path / "west").mkdir()
    settings = tmp_path / "east.toml"
    keda = yaml.safe_load((ROOT / "packaging" / "keda.yaml").read_text())
    backlog = keda["spec"]["triggers"][0]["metadata"]["query"]
    with Broker(tmp_path / "west", '[network]\nnode = "west"') as west:
        tls = tls_settings(Certificate(tmp_path, "east"))
        settings.write_text(SETTINGS.format(port=west.port) + tls)
        group = new_group(f"--config={settings}")
        jobs = {JOB: group.replicas, "west/ferrymq": [west]}
        with running_prometheus(tmp_path, jobs) as prometheus:
            leader, follower, _ = group.start().by_role()
            wait_until(lambda: prometheus.values(backlog) == [0], "a missing queue to count as 0")

            assert call(leader, "PUT", "topics/prices/subscriptions/audit")[0] < 300
            post(leader, "topics/prices/messages", "price")
            for query in ["", "", "", "", "?AMQ_SCHEDULED_DELAY=600000"]:
                post(leader, f"queues/orders/messages{query}", "order")
            post(leader, "queues/orders/receive?lease=10m")
            post(leader, f"receipts/{post(leader, 'queues/orders/receive')['receipt']}/reject")
            eventually(check_dashboard, prometheus, leader)
            wait_until(lambda: prometheus.values(backlog) == [3], "the backlog that KEDA sees")
            # The test's certificate lasts for two days.
            alerts = {"CertificateExpiring", "DeadLetters"}
            eventually(check_alerts, prometheus, alerts)

            follower.kill()
            eventually(check_alerts, prometheus, alerts | {"Unreachable", "ReplicaUnreachable"})
            leader.kill()
            not_serving = f'ALERTS{{job="{JOB}", alertname="FerryMQNotServing"}}'
            wait_until(lambda: prometheus.query(not_serving), "an alert that no broker serves")
            assert prometheus.values(backlog) == []
            groups = prometheus.api("rules")["groups"]
            assert {rule["health"] for group in groups for rule in group["rules"]} == {"ok"}
