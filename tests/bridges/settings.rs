//! Tests of a bridge's logins, transports, metrics and invalid settings.

use std::fs;

use tempfile::TempDir;

use crate::common::*;
use crate::fixture::*;

#[test]
fn a_trusted_bridge_logs_in_with_a_password_from_a_file_and_relays_the_sender() {
    let users = Users::of(&[&["ann", "--admin"], &["relay", "--trusted", "--send", "q"]]);
    let (far, temp_dir) = (Broker::with_settings(&users.setting()), TempDir::new().unwrap());
    let file = temp_dir.path().join("password");
    fs::write(&file, format!("\u{feff}{PASSWORD}\r\n")).unwrap();
    let mut consumer = Stomp::connect_with(&far, &login("ann"));
    consumer.subscribe("/queue/q", &[]);
    for scheme in ["amqp", "stomp", "amqp+ws", "stomp+ws"] {
        let keys = format!("local = 'q'\nlogin = {{ user = 'relay', password_file = {file:?} }}");
        let bridge = bridge(&format!("{scheme}://{}", far.address), "out", &keys);
        let near = Broker::with_settings(&(users.setting() + &bridge));
        Stomp::connect_with(&near, &login("ann")).send("/queue/q", &[], scheme);
        let message = consumer.receive();
        assert_eq!((message.text(), message.header("JMSXUserID")), (scheme, Some("ann")));
    }
}

#[test]
fn a_wrong_login_or_a_missing_permission_is_an_outage() {
    let users = Users::of(&[&["guest", "--send", "other"]]);
    for_each_protocol_and_direction(|protocol, direction| {
        let far = Broker::with_settings(&users.setting());
        for (password, cause) in [(PASSWORD, "permission"), ("hunter2", "")] {
            let url = format!("{protocol}://guest:{password}@{}", far.address);
            let near = Broker::with_settings(&bridge(&url, direction, "local = 'q'"));
            Stomp::connect(&near).send("/queue/q", &[], "kept");
            let outages = if cause.is_empty() { 1 } else { 4 };
            eventually("the bridge has reported its outages", || {
                state(&near)["outages"].as_u64() >= Some(outages)
            });
            let state = state(&near);
            assert!(state["last_error"].as_str().unwrap().contains(cause), "{state}");
            assert_eq!((near.depth("q"), near.depth("DLQ.q")), (1, 0));
            assert!(!format!("{state}{}", near.log()).contains(password));
        }
    });
}

#[test]
fn no_user_can_take_a_bridges_subscription() {
    let users = Users::of(&[&["eve", "--consume", "/topic/t"]]);
    let proxy = Proxy::new();
    let bridge = bridge(&format!("amqp://{}", proxy.address), "out", "local = '/topic/t'");
    let near = Broker::with_settings(&(users.setting() + &bridge));
    let headers = [&login("eve")[..], &[("client-id", "ferrymq-bridge")]].concat();
    let subscribe =
        [("destination", "/topic/t"), ("id", "0"), ("durable-subscription-name", "out")];
    let answer = Stomp::connect_with(&near, &headers).round_trip("SUBSCRIBE", &subscribe, "");
    assert!(answer.text().contains("another user's"), "{answer:?}");
}

#[test]
fn the_metrics_show_a_bridge() {
    let fixture = BridgeFixture::new("amqp", "out", ["q", "q"], "", "");
    Stomp::connect(&fixture.near).send("/queue/q", &[], "");
    await_state(&fixture.near, "moved", 1);
    let metrics = fixture.near.get("/metrics", "Host: localhost\r\n");
    for line in [r#"bridge_connected{bridge="out"} 1"#, r#"bridge_moved_total{bridge="out"} 1"#] {
        assert!(metrics.contains(line), "{metrics}");
    }
}

#[test]
fn check_names_what_is_wrong_with_a_bridge_and_shows_no_password() {
    let (temp_dir, url) = (TempDir::new().unwrap(), "amqp://127.0.0.1:1");
    let out = |keys: &str| bridge(url, "out", keys);
    for (settings, cause) in [
        (out("local = 'q'") + &out("local = 'r'"), "same name"),
        (out("local = 'a.*'"), "wildcards"),
        (bridge(url, "in", "local = '/topic/a.*'"), "wildcard"),
        (out("local = 'q'\nselector = 'a ='"), "selector"),
        (out("local = 'q'\nremote = ''"), "empty"),
        (out("local = 'q'\nwindow = 0"), "window"),
        (out("local = 'q'\nlogin = { user = 'u' }"), "needs one of password"),
        (out("local = 'q'\nlogin = { user = 'u', password_env = 'NO_SUCH_NAME' }"), "NO_SUCH_NAME"),
        (out("local = 'q'\nlogin = { usr = 'u', password = 'hunter2' }"), "usr"),
        (out("local = 'q'\ntls = { ca = 'ca.pem' }"), "amqps"),
        (bridge("mqtt://u:hunter2@host", "out", "local = 'q'"), "amqp://"),
        (bridge(url, "both", "local = 'q'"), "both"),
    ] {
        let file = temp_dir.path().join("settings.toml");
        fs::write(&file, &settings).unwrap();
        let output = ferrymq().args(["check", "--config"]).arg(file).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && stderr.contains(cause), "{settings}{stderr}");
        assert!(!stderr.contains("hunter2"), "{stderr}");
    }
}
