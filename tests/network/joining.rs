//! Tests which brokers may join a network, how nodes discover each other, and how a node is
//! removed.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::common::*;
use crate::fixture::*;

fn node(name: &str, peer: &str, before: &str) -> Broker {
    Broker::with_settings(&format!("{before}[network]\nnode = '{name}'\npeers = [{peer}]"))
}

fn links(broker: &Broker) -> usize {
    let nodes = broker.json("/api/network")["nodes"].take();
    nodes.as_array().unwrap().iter().filter(|node| node["linked"] == true).count()
}

#[track_caller]
fn await_error(broker: &Broker, cause: &str) {
    eventually(cause, || broker.json("/api/network")["failures"].to_string().contains(cause));
}

#[test]
fn a_star_becomes_a_mesh_that_outlives_its_hub() {
    let mut hub = node("hub", "", "");
    let peer = format!("'amqp://localhost:{}'", hub.address.port());
    let leaves = ["a", "b", "c"].map(|name| node(name, &peer, ""));
    eventually("all nodes are linked", || leaves.iter().all(|leaf| links(leaf) == 3));
    hub.kill();
    Stomp::connect(&leaves[0]).send("/queue/q", &[], "direct");
    assert_eq!(Stomp::consumer(&leaves[2], "/queue/q", &[]).texts(1), ["direct"]);
}

#[test]
fn nodes_that_all_list_each_other_and_themselves_keep_one_link_each() {
    let proxies = [Proxy::new(), Proxy::new(), Proxy::new()];
    let peers = proxies.each_ref().map(|proxy| format!("'amqp://{}'", proxy.address)).join(",");
    let nodes = ["a", "b", "c"].map(|name| node(name, &peers, ""));
    proxies.iter().zip(&nodes).for_each(|(proxy, node)| proxy.set_target(node.address));
    eventually("each pair of nodes has one connection", || {
        let is_settled =
            |node| links(node) == 2 && node.json("/api/network")["failures"][0].is_null();
        let accepted = |node: &Broker| node.json("/api/connections")["total"].as_u64().unwrap();
        nodes.iter().all(is_settled) && nodes.iter().map(accepted).sum::<u64>() == 3
    });
}

#[test]
fn only_a_trusted_administrator_may_be_a_node() {
    let users = Users::of(&[
        &["root", "--admin"],
        &["relay", "--trusted", "--send", ">"],
        &["node", "--admin", "--trusted"],
    ]);
    let seed = node("seed", "", &users.setting());
    let peer = |user| format!("'amqp://{user}:{PASSWORD}@{}'", seed.address);
    for user in ["root", "relay"] {
        await_error(&node("poser", &peer(user), ""), "trusted and admin");
    }
    let joined = node("b", &peer("node"), "");
    let login = [("login", "root"), ("passcode", PASSWORD)];
    Stomp::connect_with(&seed, &login).send("/queue/q", &[], "signed");
    let message = Stomp::consumer(&joined, "/queue/q", &[]).receive();
    assert_eq!(message.header("JMSXUserID"), Some("root"));
    assert!(!joined.log().contains(PASSWORD));
}

#[test]
fn a_queue_on_a_node_has_the_permissions_of_its_name() {
    let users = Users::of(&[&["shop", "--send", "orders"]]);
    let settings = users.setting() + "[network]\nnode = 'a'\nnodes = ['b']";
    let broker = Broker::with_settings(&settings);
    let mut producer = Stomp::connect_with(&broker, &[("login", "shop"), ("passcode", PASSWORD)]);
    producer.send("/queue/orders@b", &[], "");
    let answer = producer.round_trip("SEND", &[("destination", "/queue/other@b")], "");
    assert!(answer.text().contains("permission"), "{answer:?}");
}

#[test]
fn a_duplicate_node_name_or_a_standalone_peer_is_refused_with_the_reason() {
    let [a, b] = chain();
    for name in ["a", "b"] {
        await_error(&node(name, &format!("'amqp://{}'", a.address), ""), "two brokers");
    }
    assert_eq!(b.peer_status("a")["linked"], true);
    let alone = Broker::start();
    await_error(&node("c", &format!("'amqp://{}'", alone.address), ""), "not a node");
}

#[test]
fn a_node_that_is_forgotten_has_its_messages_dead_lettered() {
    let [mut a, mut b] = chain();
    let forget = |node: &Node| {
        let mut stream = TcpStream::connect(node.http).unwrap();
        let request =
            "DELETE /api/network/nodes/b HTTP/1.1\r\nHost: localhost\r\nConnection: close";
        write!(stream, "{request}\r\n\r\n").unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        response
    };
    Stomp::consumer(&b, "/topic/t::s", &[]).disconnect();
    a.await_peer_status("b", "subscriptions", 1);
    assert!(forget(&a).starts_with("HTTP/1.1 409"));
    b.kill();
    a.await_peer_status("b", "linked", false);
    Stomp::connect(&a).send("/queue/q@b", &[], "stranded");
    a.crash_and_restart();
    let metrics = a.get("/metrics", "Host: localhost\r\n");
    assert!(metrics.contains(r#"ferrymq_node_waiting_messages{node="b"} 1"#), "{metrics}");
    assert!(forget(&a).starts_with("HTTP/1.1 200"));
    a.crash_and_restart();
    assert!(a.peer_status("b").is_null());
    assert_eq!(Stomp::consumer(&a, "/queue/DLQ.q", &[]).texts(1), ["stranded"]);
}

/// Replaces the data of a node that is not running with an import of its export.
fn export_and_import(node: &Node) {
    let (data, file) = (node.data_dir(), node.data_dir().with_extension("jsonl"));
    let run = |tool| {
        let mut command = ferrymq();
        let output = command.args(["store", tool]).arg(&file).arg("--data-dir").arg(&data).output();
        assert!(output.as_ref().unwrap().status.success(), "{output:?}");
    };
    run("export");
    std::fs::remove_dir_all(&data).unwrap();
    run("import");
}

#[test]
fn a_nodes_data_can_be_exported_and_imported() {
    let [mut a, mut b] = chain();
    Stomp::consumer(&a, "/topic/t::s", &[]).disconnect();
    b.await_peer_status("a", "subscriptions", 1);
    Stomp::connect(&b).send("/topic/t", &[], "with a later epoch than a's");
    b.await_peer_status("a", "sent", 1);
    a.kill();
    Stomp::connect(&b).send("/topic/t", &[], "in the outbox");
    b.kill();
    [&a, &b].into_iter().for_each(export_and_import);
    b.restart();
    Stomp::connect(&b).send("/topic/t", &[], "afterwards");
    a.restart();
    let texts = Stomp::consumer(&a, "/topic/t::s", &[]).texts(3);
    assert_eq!(texts, ["with a later epoch than a's", "in the outbox", "afterwards"]);
}

#[test]
fn a_node_cannot_be_renamed_while_it_holds_messages_for_another() {
    let [mut a, mut b] = chain();
    b.kill();
    Stomp::connect(&a).send("/queue/q@b", &[], "on its way");
    a.kill();
    export_and_import(&a);
    let refused = a.command().args(["--node", "c"]).output().unwrap();
    let stderr = String::from_utf8_lossy(&refused.stderr);
    assert!(!refused.status.success() && stderr.contains("keep --node a"), "{stderr}");

    a.restart();
    b.restart();
    assert_eq!(Stomp::consumer(&b, "/queue/q", &[]).texts(1), ["on its way"]);
    a.await_peer_status("b", "waiting_messages", 0);
    assert!(a.broker.stop_with(rustix::process::Signal::TERM).success());
    let settings = a.data_dir().with_file_name("settings.toml");
    let renamed = std::fs::read_to_string(&settings).unwrap().replace("node = 'a'", "node = 'c'");
    std::fs::write(settings, renamed).unwrap();
    a.restart();
    a.wait_for_log("this node was a");
    b.await_peer_status("c", "linked", true);
}

#[test]
fn check_names_what_is_wrong_with_the_network_and_shows_no_password() {
    for (flags, cause) in [
        ("--peer amqp://host", "--node"),
        ("--node a.b", "letters"),
        ("--node a --peer stomp://u:hunter2@host", "AMQP"),
        ("--node a --peer http://u:hunter2@host", "amqp://"),
        ("--node a --advertise host", "host and port"),
    ] {
        let output = ferrymq().arg("check").args(flags.split(' ')).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && stderr.contains(cause), "{flags}: {stderr}");
        assert!(!stderr.contains("hunter2"), "{stderr}");
    }
}
