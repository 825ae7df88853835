"""Tests of what the Helm chart renders, and of the values that it refuses."""

import json
import re
import tomllib

import pytest
import yaml

from harness.broker import ROOT
from harness.helm import CHART, GROUP, MONITORED, RELEASE, SINGLE, helm, render
from harness.prometheus import ALERTS, DASHBOARD


def monitored(**alerts) -> dict:
    return SINGLE | {"monitoring": MONITORED["monitoring"] | {"alerts": {"enabled": True} | alerts}}


def pod_template(objects: dict) -> dict:
    return objects["StatefulSet", RELEASE]["spec"]["template"]


def rules_by_name(rules: dict) -> dict:
    return {rule["alert"]: rule for group in rules["groups"] for rule in group["rules"]}


@pytest.mark.parametrize("values", [SINGLE, GROUP | MONITORED], ids=["single", "group"])
def test_the_chart_passes_the_linter(values):
    done = helm("lint", "--strict", CHART, values=values)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_chart_has_the_version_of_the_broker():
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (SINGLE | {"image": {}}, "image.repository is not set"),
        (SINGLE | {"users": {}}, "users.secret is not set"),
        (SINGLE | {"tls": {}}, "tls.secret is not set"),
        (SINGLE | {"tls": {"allowPlaintext": True, "clientCaSecret": "ca"}}, "needs tls.secret"),
        (SINGLE | {"tls": {"allowPlaintext": "false"}}, "allowPlaintext.*want boolean"),
        (SINGLE | {"replicas": 3}, "replication.secret is not set"),
        (GROUP | {"replicas": 2}, "replicas.*one of 1, 3, 5"),
        (GROUP | {"replication": {"clusterDomain": None}}, "missing property 'clusterDomain'"),
        (SINGLE | {"replicaCount": 3}, "'replicaCount' not allowed"),
        (SINGLE | {"ports": {"web": 8161}}, "ports.web is 8161, which is already the HTTP port"),
        (SINGLE | {"ports": {"jms": 5672}}, "ports.jms is 5672, which is already ports.amqp"),
        (SINGLE | {"ports": {"http": 8080}}, "ports.http has a name that the chart uses"),
        (SINGLE | {"monitoring": {"podMonitor": {"enabled": True}}}, "loginSecret is not set"),
        (SINGLE | {"monitoring": {"alerts": {"enabled": True}}}, "needs monitoring.podMonitor"),
        (monitored(disabled=["Typo"]), "alerts that do not exist: Typo"),
    ],
    ids=lambda parameter: parameter if isinstance(parameter, str) else "",
)
def test_values_that_cannot_work_are_refused_with_the_cause(values, cause):
    done = helm("template", RELEASE, CHART, values=values)
    assert done.returncode == 1
    assert re.search(cause, done.stderr), done.stderr


def test_a_name_too_long_for_a_stateful_set_is_refused():
    assert ("StatefulSet", "q" * 44 + "-ferrymq") in render(GROUP, "q" * 44)
    assert "shorter release name" in helm("template", "q" * 45, CHART, values=GROUP).stderr


def test_text_in_the_values_stays_text():
    text = '  # {{ .Release.Name }} "a": <b> & é\n---\nkind: Secret\n\ttopics = ["x.>"]  \n'
    values = {"settings": text, "podAnnotations": {"note": text}, "podLabels": {"tier": "007"}}
    objects = render(SINGLE | values | {"users": {"secret": "123"}})
    assert objects["ConfigMap", RELEASE]["data"] == {"ferrymq.toml": text}
    pod = pod_template(objects)
    assert pod["metadata"]["annotations"]["note"] == text
    assert pod["metadata"]["labels"]["tier"] == "007"
    assert pod["spec"]["volumes"][-1]["secret"]["secretName"] == "123"


def test_an_optional_value_may_be_left_empty():
    empty = dict.fromkeys(["settings", "podLabels", "podAnnotations", "priorityClassName"])
    assert render(monitored(disabled=None) | empty) == render(monitored())


def test_new_settings_replace_no_pod():
    changed = render(SINGLE | {"settings": 'topics = ["prices"]'})
    assert pod_template(changed) == pod_template(render(SINGLE))


def test_only_a_group_has_a_disruption_budget_and_needs_separate_nodes():
    single, group = render(SINGLE), render(GROUP)
    assert ("PodDisruptionBudget", RELEASE) not in single
    assert "podAntiAffinity" not in pod_template(single)["spec"]["affinity"]
    selector = {"matchLabels": pod_template(group)["metadata"]["labels"]}
    assert group["PodDisruptionBudget", RELEASE]["spec"] == {
        "maxUnavailable": 1,
        "selector": selector,
    }
    assert pod_template(group)["spec"]["affinity"]["podAntiAffinity"] == {
        "requiredDuringSchedulingIgnoredDuringExecution": [
            {"topologyKey": "kubernetes.io/hostname", "labelSelector": selector}
        ]
    }


def test_the_service_has_the_chosen_ports_and_leads_to_the_pods():
    ports = {"amqp": None, "stomp": None, "websocket": None, "openwire": 6000}
    objects = render(SINGLE | {"ports": ports, "service": {"http": False}})
    service, pod = objects["Service", RELEASE]["spec"], pod_template(objects)
    assert service["selector"] == pod["metadata"]["labels"]
    targets = {
        port["name"]: port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]
    }
    mapped = {port["port"]: targets[port["targetPort"]] for port in service["ports"]}
    assert mapped == {5671: 5671, 6000: 6000}


def test_a_release_has_the_dashboard_and_the_alerts_of_its_own_job():
    objects = render(monitored(disabled=["FerryMQDeadLetters"]))
    dashboard = objects["ConfigMap", f"{RELEASE}-dashboard"]["data"]["ferrymq.json"]
    assert json.loads(dashboard) == json.loads(DASHBOARD.read_text())

    (endpoint,) = objects["PodMonitor", RELEASE]["spec"]["podMetricsEndpoints"]
    job = endpoint["relabelings"][0]["replacement"]
    rules = rules_by_name(objects["PrometheusRule", RELEASE]["spec"])
    all_rules = rules_by_name(yaml.safe_load(ALERTS.read_text()))
    assert all_rules.keys() - rules.keys() == {"FerryMQDeadLetters"}
    for name, rule in rules.items():
        assert rule["annotations"] == all_rules[name]["annotations"]
        matchers = re.findall(r"\b(?:up|ferrymq_\w+)\b(\{[^,}]*)?", rule["expr"])
        assert set(matchers) == {f'{{job="{job}"'}, name
