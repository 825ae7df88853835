//! Tests of metrics, history, health checks and the OpenAPI document.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use crate::client::{Api, encoded, fill};
use crate::common::{Broker, Stomp, eventually};

fn scrape(api: &Api, query: &str) -> HashMap<String, f64> {
    let response = api.call("GET", &format!("/metrics{query}"), "");
    assert!(response.text().ends_with("# EOF\n"), "{}", response.text());
    let samples = response.text().lines().filter(|line| !line.starts_with('#'));
    let samples = samples.map(|line| line.rsplit_once(' ').unwrap());
    samples.map(|(name, value)| (name.into(), value.parse().unwrap())).collect()
}

#[test]
fn metrics_cover_the_broker_and_each_queue() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    fill(&broker, "q", 3, &[]);
    api.send(&encoded("a\"b\\"), "", "x");
    let id = api.put("topics/t/subscriptions/s")["id"].clone();
    api.post(&format!("subscriptions/{id}/pause"));
    let receipt = api.post("queues/q/receive")["receipt"].clone();
    api.post(&format!("receipts/{}/reject", receipt.as_str().unwrap()));

    let metrics = scrape(&api, "");
    let paused =
        format!(r#"subscription_paused{{id="{id}",topic="t",subscription="s",client_id=""}}"#);
    for (name, value) in [
        ("messages", 4),
        ("enqueued_total", 5),
        ("dead_letters", 1),
        ("memory_limit_bytes", 256 << 20),
        ("disk_short", 0),
        ("active", 1),
        (concat!("build_info{version=\"", env!("CARGO_PKG_VERSION"), "\"}"), 1),
        ("refused_sends_total", 0),
        (r#"queue_messages_ready{queue="q"}"#, 2),
        (r#"queue_dead_lettered_total{queue="q"}"#, 1),
        (r#"queue_messages{queue="a\"b\\"}"#, 1),
        (&paused, 1),
    ] {
        assert_eq!(
            metrics.get(&format!("ferrymq_{name}")),
            Some(&value.into()),
            "{name}: {metrics:?}"
        );
    }
    let syncs = metrics["ferrymq_journal_sync_seconds_count"];
    assert!(syncs >= 5.0 && metrics["ferrymq_journal_bytes"] > 0.0);
    assert_eq!(metrics[r#"ferrymq_journal_sync_seconds_bucket{le="+Inf"}"#], syncs);
    eventually("the oldest message has aged", || {
        scrape(&api, "")["ferrymq_oldest_message_age_seconds"] > 0.0
    });
    let top = scrape(&api, "?top=1")
        .into_keys()
        .filter(|name| name.starts_with("ferrymq_queue_messages{"));
    assert_eq!(top.collect::<Vec<_>>(), [r#"ferrymq_queue_messages{queue="q"}"#]);
}

#[test]
fn a_refused_send_is_counted() {
    let broker = Broker::with_settings("[[policy]]\nqueues = 'q'\nmax_messages = 1");
    fill(&broker, "q", 1, &[]);
    let answer = Stomp::connect(&broker).round_trip("SEND", &[("destination", "q")], "");
    assert_eq!(answer.command, "ERROR");
    assert_eq!(scrape(&Api::of(&broker), "")["ferrymq_refused_sends_total"], 1.0);
}

#[test]
fn rates_rise_with_traffic_fall_without_it_and_leave_a_history() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    api.put("queues/a.quiet");
    api.put("queues/busy");
    api.get("queues/busy/history");
    eventually("the busy queue has the highest rate", || {
        api.send("busy", "persistent=false", "x");
        api.column("queues?sort=rate", "name")[0] == "busy"
    });
    eventually("the rate falls to zero", || api.get("queues/busy")["rates"]["enqueued"] == 0.0);
    for path in ["history", "queues/busy/history"] {
        let Value::Array(points) = api.get(path) else { panic!() };
        assert!(
            points.iter().any(|point| point["rates"]["enqueued"].as_f64() > Some(0.0)),
            "{points:?}"
        );
        assert_eq!(points.last().unwrap()["messages"], api.depth("busy"));
    }
}

#[test]
fn a_broker_that_takes_clients_is_healthy_and_ready() {
    let broker = Broker::start();
    for path in ["/healthz", "/readyz"] {
        let response = Api::of(&broker).call("GET", path, "");
        assert_eq!((response.status, response.text()), (200, "ok\n"));
    }
}

#[test]
fn an_unlisted_host_header_is_allowed_only_for_health_probes() {
    let broker = Broker::with_settings("[limits]\ndisk_free = '1000 PiB'");
    let detailed = || broker.get("/healthz", "Host: localhost\r\n");
    eventually("the disk alarm is raised", || detailed().contains("producers may be waiting"));
    for host in ["Host: 10.42.0.17:8161\r\n", "Host: [fd00::11]:8161\r\n", "Host: mq.example\r\n"] {
        for path in ["/healthz", "/readyz"] {
            let answer = broker.get(path, host);
            assert!(answer.starts_with("HTTP/1.1 200") && answer.ends_with("\r\nok\n"), "{answer}");
            let from_page = broker.get(path, &format!("{host}Origin: http://mq.example\r\n"));
            assert!(from_page.starts_with("HTTP/1.1 403"), "{from_page}");
        }
        for path in ["/", "/metrics", "/api/queues", "/api/openapi.json", "/healthz/../metrics"] {
            assert!(broker.get(path, host).starts_with("HTTP/1.1 403"), "{host}{path}");
        }
    }
}

#[test]
fn a_cross_origin_request_can_neither_read_nor_change_anything() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    api.send("q", "", "stays");
    for (method, path) in [("GET", "queues"), ("GET", "/metrics"), ("POST", "queues/q/purge")] {
        let response = api.try_call(method, path, &[("origin", "https://example.com")], b"");
        assert_eq!(response.unwrap().status, 403);
    }
    assert_eq!(api.depth("q"), 1);
}

#[test]
fn every_described_operation_is_served_and_every_schema_is_there() {
    let broker = Broker::start();
    let api = Api::of(&broker);
    let description = api.get("openapi.json");
    let mut ids = HashSet::new();
    for (template, operations) in description["paths"].as_object().unwrap() {
        for (method, operation) in operations.as_object().unwrap() {
            assert!(ids.insert(operation["operationId"].as_str().unwrap()), "{operation}");
            let parameters = operation["parameters"].as_array().into_iter().flatten();
            let path = parameters.filter(|parameter| parameter["in"] == "path").fold(
                template.clone(),
                |path, parameter| {
                    path.replace(&format!("{{{}}}", parameter["name"].as_str().unwrap()), "999")
                },
            );
            assert!(!path.contains('{'), "{path}");
            let response = api.call(&method.to_uppercase(), &path, "");
            let is_served = response.status != 405 && !response.text().contains("no such path");
            assert!(is_served && response.status < 500, "{method} {path}: {}", response.text());
        }
    }
    for id in ["queues_browse", "queues_send_to_queue", "subscriptions_replay", "receipts_ack"] {
        assert!(ids.contains(id), "{id}");
    }
    for reference in description.to_string().split("#/components/schemas/").skip(1) {
        let name = reference.split('"').next().unwrap();
        assert!(description["components"]["schemas"][name].is_object(), "{name}");
    }
}

#[test]
fn retained_messages_are_reported_as_such_and_not_as_a_backlog() {
    let broker = Broker::with_settings("[[policy]]\ntopics = 't'\nretain_messages = 3");
    let api = Api::of(&broker);
    fill(&broker, "/topic/t", 4, &[]);
    api.put("topics/t/subscriptions/s");
    fill(&broker, "/topic/t", 1, &[]);

    let metrics = scrape(&api, "");
    assert_eq!(metrics[r#"ferrymq_topic_retained_messages{topic="t"}"#], 3.0);
    assert_eq!(metrics["ferrymq_messages"], 1.0);
    assert!(!metrics.keys().any(|name| name.contains("$retained")), "{metrics:?}");
    assert_eq!(api.get("topics/t")["messages"], 1);
    let listed = api.get("subscriptions")["items"].take();
    let [retained, ordinary] = &listed.as_array().unwrap()[..] else { panic!("{listed}") };
    assert!(retained["retained"] == true && ordinary["retained"] == false);
    assert!(retained["messages"] == 3 && retained["oldest_age_ms"].is_null());

    let overview = api.call("GET", "/", "");
    assert!(overview.text().contains("t::s") && !overview.text().contains("$retained"));
    let list = api.call("GET", "/subscriptions", "");
    assert_eq!(list.text().matches("No consumer</span></td>").count(), 1, "{}", list.text());
    assert!(list.text().contains("Retained"));
}
