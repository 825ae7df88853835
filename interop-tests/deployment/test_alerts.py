"""Tests the alert rules with promtool, on 40 minutes of a group's samples, one for each minute."""

import json
import re
import subprocess

import yaml

from harness.broker import ROOT
from harness.prometheus import ALERTS

JOB = "messaging/ferrymq"
DAY = 86400
ORDERS_AGE = 'queue_oldest_message_age_seconds{queue="orders"}'
AUDIT = {"topic": "prices", "subscription": "audit"}
AUDIT_AGE = 'subscription_oldest_message_age_seconds{topic="prices",subscription="audit"}'
LEADER = {"instance": "a"}

# A healthy group, in promtool's notation. A series is the leader's unless it names an instance.
HEALTHY = {
    "up": "1x40",
    'up{instance="b"}': "1x40",
    "active": "1x40",
    'active{instance="b"}': "0x40",
    "settings_valid": "1x37 0x3",
    "settings_restart_needed": "0x15 1x25",
    "start_time_seconds": "0x10 600x10 1200x20",
    "certificate_expiry_time_seconds": f"{15 * DAY}x40",
    "failed_logins_total": "0+5x40",
    "producers_blocked": "0x30 1 0x9",
    "disk_short": "0x40",
    "metadata_used_bytes": "79x40",
    "metadata_limit_bytes": "100x40",
    "journal_sync_seconds_sum": "0+9x40",
    "journal_sync_seconds_count": "0+100x40",
    "damaged_messages": "0x40",
    ORDERS_AGE: "890x40",
    'queue_oldest_message_age_seconds{queue="DLQ.orders"}': f"{DAY}x40",
    AUDIT_AGE: "890x40",
    "dead_lettered_total": "0 7x39",
    "overflow_dropped_total": "0 7x39",
    "refused_sends_total": "0x35 1x5",
    "xa_oldest_in_doubt_seconds": "590x40",
    'replica_reachable{replica="b"}': "1x37 0x3",
    'replica_reachable{instance="b",replica="c"}': "0x40",
    'replica_lag_entries{replica="b"}': "900x35 5000x5",
    "replica_elections_total": "0x30 1 2 3 4x7",
    "replica_repairs_total": "0x40",
    'bridge_connected{bridge="rabbit"}': "1x37 0x3",
    'node_linked{node="west"}': "1x37 0x3",
}

# For each alert, the series that differ from the healthy ones, and the alert's labels at the end.
FAULTS = {
    "Missing": (dict.fromkeys(HEALTHY, "_x40"), None),
    "Unreachable": ({'up{instance="b"}': "1x30 0x10"}, {"instance": "b"}),
    "NotServing": ({"active": "1x36 0x4"}, {}),
    "SettingsInvalid": ({"settings_valid": "1x30 0x10"}, LEADER),
    "RestartNeeded": ({"settings_restart_needed": "0x5 1x35"}, LEADER),
    "Restarting": ({"start_time_seconds": "0x20 1200x5 1500x5 1800x10"}, LEADER),
    "CertificateExpiring": ({"certificate_expiry_time_seconds": f"{13 * DAY}x40"}, LEADER),
    "FailedLogins": ({"failed_logins_total": "0+7x40"}, {}),
    "ProducersBlocked": ({"producers_blocked": "0x25" + " 1 1 1 1 0" * 3}, LEADER),
    "DiskFull": ({"disk_short": "0x36 1x4"}, LEADER),
    "MetadataNearLimit": ({"metadata_used_bytes": "81x40"}, LEADER),
    "SlowDisk": ({"journal_sync_seconds_sum": "0+11x40"}, LEADER),
    "DamagedMessages": ({"damaged_messages": "0x38 1x2"}, LEADER),
    # The alert's timer goes on when another replica becomes the leader.
    "QueueStalled": (
        {
            ORDERS_AGE: "0+60x37 stale",
            'queue_oldest_message_age_seconds{instance="b",queue="orders"}': "_x38 2280+60x2",
        },
        {"queue": "orders"},
    ),
    "SubscriptionStalled": ({AUDIT_AGE: "0+60x40"}, AUDIT),
    "DeadLetters": ({"dead_lettered_total": "7x30 8x10"}, {}),
    "MessagesDropped": ({"overflow_dropped_total": "7x30 8x10"}, {}),
    "SendsRefused": ({"refused_sends_total": "0+1x40"}, {}),
    "TransactionInDoubt": ({"xa_oldest_in_doubt_seconds": "0+60x40"}, LEADER),
    "ReplicaUnreachable": ({'replica_reachable{replica="b"}': "1x30 0x10"}, {"replica": "b"}),
    "ReplicaLagging": ({'replica_lag_entries{replica="b"}': "1100x40"}, {"replica": "b"}),
    "FrequentElections": ({"replica_elections_total": "0x30 1+1x9"}, {}),
    "ReplicaRepaired": ({"replica_repairs_total": "1x40"}, LEADER),
    "BridgeDown": ({'bridge_connected{bridge="rabbit"}': "1x30 0x10"}, {"bridge": "rabbit"}),
    "NodeUnlinked": ({'node_linked{node="west"}': "1x30 0x10"}, {"node": "west"}),
}

GROUPS = yaml.safe_load(ALERTS.read_text())["groups"]
RULES = {rule["alert"]: rule for group in GROUPS for rule in group["rules"]}


def selector(name: str, labels: dict) -> str:
    return name + "{" + ",".join(f'{label}="{text}"' for label, text in labels.items()) + "}"


def promtool_case(name: str, changes: dict, firing: list[dict], job: str = JOB) -> dict:
    """Returns a test in which exactly the alerts with the labels in `firing` fire at the end."""
    inputs = []
    for series, values in (HEALTHY | changes).items():
        metric = series.partition("{")[0]
        labels = {"job": job} | LEADER | dict(re.findall(r'(\w+)="(.*?)"', series))
        metric = metric if metric == "up" else f"ferrymq_{metric}"
        inputs.append({"series": selector(metric, labels), "values": values})
    check = {
        "expr": 'sum without (alertstate, severity) (ALERTS{alertstate="firing"})',
        "eval_time": "40m",
        "exp_samples": [{"labels": selector("", labels), "value": 1} for labels in firing],
    }
    return {"name": name, "interval": "1m", "input_series": inputs, "promql_expr_test": [check]}


def test_each_alert_fires_for_its_fault_and_for_no_other(tmp_path):
    cases = [promtool_case("healthy", {}, [])]
    for name, (changes, labels) in FAULTS.items():
        labels = {} if labels is None else {"job": JOB} | labels
        summary = RULES[f"FerryMQ{name}"]["annotations"]["summary"]
        assert set(re.findall(r"\$labels\.(\w+)", summary)) <= labels.keys(), name
        cases.append(promtool_case(name, changes, [{"alertname": f"FerryMQ{name}"} | labels]))
    other_job = {"up": "0x40", "disk_short": "1x40"}
    cases.append(promtool_case("another job", other_job, [{"alertname": "FerryMQMissing"}], "web"))

    tests = tmp_path / "tests.yaml"
    tests.write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": cases}))
    for command in (["check", "rules", ALERTS], ["test", "rules", tests]):
        done = subprocess.run(["promtool", *command], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_every_alert_has_a_test_and_a_row_in_the_manual():
    assert RULES.keys() == {f"FerryMQ{name}" for name in FAULTS}
    manual = (ROOT / "docs" / "monitoring.md").read_text()
    rows = dict(re.findall(r"^\| `(FerryMQ\w+)` \| (\w+) \|", manual, re.MULTILINE))
    assert rows == {name: rule["labels"]["severity"] for name, rule in RULES.items()}
