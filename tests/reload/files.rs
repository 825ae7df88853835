//! What starts a reload, and what happens to a file that cannot be applied.

use std::fs;
use std::os::unix::fs::symlink;

use rustix::process::Signal;
use serde_json::json;

use crate::client::Api;
use crate::common::{Broker, PASSWORD, Stomp, Users, eventually};
use crate::fixture::{policy, whole_file};

fn cap(messages: usize) -> String {
    format!("[[queue]]\nname = 'q'\n{}", policy("q", &format!("max_messages = {messages}")))
}

#[track_caller]
fn await_cap(broker: &Broker, messages: usize) {
    eventually("the cap applies", || broker.setting("q", "max_messages")["value"] == messages);
}

#[test]
fn sighup_reloads_a_file_that_has_not_changed() {
    let broker = Broker::start();
    broker.signal(Signal::HUP);
    eventually("the reload is counted", || broker.json("/api/reload")["reloads"] == 1);
}

#[test]
fn a_write_and_a_swap_of_symbolic_links_are_noticed() {
    let broker = Broker::with_settings(&cap(1));
    fs::write(broker.settings_file(), whole_file(&cap(2))).unwrap();
    await_cap(&broker, 2);

    // As in a Kubernetes volume, the file links into `..data`, which links to the current version.
    let path = |name: &str| broker.settings_file().with_file_name(name);
    let swap = |target: &str, link: &str| {
        symlink(target, path("link")).unwrap();
        fs::rename(path("link"), path(link)).unwrap();
    };
    for messages in [3, 4] {
        fs::create_dir(path(&format!("v{messages}"))).unwrap();
        fs::write(path(&format!("v{messages}/settings.toml")), whole_file(&cap(messages))).unwrap();
    }
    swap("v3", "..data");
    swap("..data/settings.toml", "settings.toml");
    await_cap(&broker, 3);
    swap("v4", "..data");
    await_cap(&broker, 4);
}

#[test]
fn a_bad_file_changes_nothing_and_the_log_the_api_and_the_console_say_why() {
    let broker = Broker::with_settings(&cap(1));
    let (api, mut client) = (Api::of(&broker), Stomp::connect(&broker));
    let taken = format!("[[listener]]\naddress = '{}'", broker.http);
    let bridge =
        "[[bridge]]\nname = 'b'\ndirection = 'in'\nlocal = 'a.>'\nurl = 'amqp://127.0.0.1:1'";
    for (mistake, why) in [
        ("max_mesages = 5", "line 9, column 1: unknown field `max_mesages`"),
        (taken.as_str(), "cannot listen on"),
        ("[[listener]]\naddress = '0.0.0.0:0'", "is not a loopback address"),
        (bridge, "in the bridge"),
        ("[[queue]]\nname = 'a.*'", "expected no wildcards"),
        ("[[subscription]]\ntopic = 't'\nname = 'a,b'", "cannot declare"),
        ("[tls]\nkey = 'key.pem'", "TLS is only half set up"),
    ] {
        broker.try_reload(&format!("{}\n{mistake}", cap(2))).fails(422, why);
        assert_eq!(broker.setting("q", "max_messages")["value"], 1, "{mistake}");
        assert!(api.get("reload")["error"].as_str().unwrap().contains(why));
        assert!(broker.get("/", "Host: localhost\r\n").contains(why));
        broker.wait_for_log(why);
    }
    fs::write(broker.settings_file(), "").unwrap();
    api.call("POST", "reload", "").fails(422, "is empty");
    fs::remove_file(broker.settings_file()).unwrap();
    api.call("POST", "reload", "").fails(422, "cannot read the settings");
    client.send("other", &[], "still connected");
    Stomp::connect(&broker);

    let state = broker.reload(&cap(2));
    assert!(state["error"].is_null() && state["failures"].as_u64() >= Some(9), "{state}");
    assert!(!broker.get("/", "Host: localhost\r\n").contains("was refused"));
}

#[test]
fn a_file_that_has_become_shorter_is_loaded_only_after_a_while() {
    let broker = Broker::with_settings(&cap(1_000_000));
    Api::of(&broker).put("queues/q");
    broker.write_settings(&cap(10));
    std::thread::sleep(std::time::Duration::from_secs(2));
    assert_eq!(broker.setting("q", "max_messages")["value"], 1_000_000);
    await_cap(&broker, 10);
}

#[test]
fn a_port_is_not_opened_under_security_that_the_same_file_withdraws() {
    let broker = Broker::with_settings("allow_anonymous = true");
    broker
        .try_reload("[[listener]]\naddress = '0.0.0.0:0'")
        .fails(422, "is not a loopback address");
}

#[test]
fn a_node_takes_larger_messages_only_after_a_restart() {
    let node = |size| format!("[network]\nnode = 'a'\n[limits]\nmessage_size = '{size} KiB'");
    let broker = Broker::with_settings(&node(64));
    assert_eq!(broker.reload(&node(256))["needs_restart"], json!(["limits.message_size"]));
    let answer =
        Stomp::connect(&broker).round_trip("SEND", &[("destination", "q")], vec![b'x'; 100 << 10]);
    assert_eq!(answer.command, "ERROR");
}

#[test]
fn a_key_that_needs_a_restart_is_reported_until_it_is_put_back() {
    let broker = Broker::with_settings(&cap(1));
    let fixed = "allow_anonymous = true\n[limits]\ndisk_free = 1\n[quotas.ann]\nstored = 1\n";
    let keys = ["allow_anonymous", "limits.disk_free", "quotas.ann.stored"];
    for messages in [2, 3] {
        assert_eq!(
            broker.reload(&format!("{fixed}{}", cap(messages)))["needs_restart"],
            json!(keys)
        );
        assert_eq!(broker.setting("q", "max_messages")["value"], messages);
    }
    broker.wait_for_log(&format!("these settings need a restart: {}", keys.join(", ")));
    assert!(broker.get("/", "Host: localhost\r\n").contains(&keys.join(", ")));
    // The broker still needs logins off loopback, whatever the file now says.
    let exposed = format!("{fixed}[[listener]]\naddress = '0.0.0.0:0'");
    broker.try_reload(&exposed).fails(422, "is not a loopback address");
    assert_eq!(broker.reload(&cap(3))["needs_restart"], json!([]));
}

#[test]
fn the_log_level_changes_unless_a_flag_or_the_environment_overrides_the_file() {
    let mut broker = Broker::start();
    let debug_lines = |broker: &Broker| {
        Stomp::connect(broker);
        broker.log().lines().filter(|line| line.contains("DEBUG connected")).count()
    };
    assert_eq!(debug_lines(&broker), 0);
    broker.reload("log = 'debug'");
    assert_eq!(debug_lines(&broker), 1);
    broker.reload("");
    assert_eq!(debug_lines(&broker), 1);

    broker.kill();
    broker.restart_with(|command| {
        command.args(["--log=info", "--allow-anonymous"]).env("FERRYMQ_LIMITS_MEMORY", "64 MiB")
    });
    let state = broker.reload("log = 'debug'\nallow_anonymous = false\n[limits]\nmemory = '1 GiB'");
    assert_eq!(state["overridden"], json!(["allow_anonymous", "limits.memory", "log"]));
    assert_eq!(state["needs_restart"], json!([]));
    assert_eq!((debug_lines(&broker), broker.statistic("memory_limit")), (1, 64 << 20));
}

#[test]
fn only_an_administrator_may_reload_or_see_the_state() {
    let users = Users::of(&[&["root", "--admin"], &["ann"]]);
    let broker = Broker::with_settings(&users.setting());
    let api = Api::of(&broker);
    for method in ["GET", "POST"] {
        assert_eq!(api.call(method, "reload", "").status, 401);
        assert_eq!(api.as_user("ann", PASSWORD).call(method, "reload", "").status, 403);
        assert_eq!(api.as_user("root", PASSWORD).call(method, "reload", "").status, 200);
    }
}
