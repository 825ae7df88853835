//! What a reload does to listeners, limits, quotas, origins and bridges.

use std::net::{SocketAddr, TcpListener, TcpStream};

use serde_json::json;

use crate::client::Api;
use crate::common::{Broker, PASSWORD, Stomp, Users, eventually, login};
use crate::fixture::{LISTENER, assert_refused, try_send};

fn connect_to(address: SocketAddr) -> Stomp {
    let mut client = Stomp::over(TcpStream::connect(address).unwrap());
    client.write("CONNECT", &[("accept-version", "1.2")], "");
    client.expect("CONNECTED");
    client
}

#[test]
fn listeners_come_and_go_and_their_clients_stay() {
    let broker = Broker::start();
    broker.reload(&LISTENER.repeat(2));
    let log = broker.log();
    let added = log.lines().find_map(|line| line.split_once("INFO listening on ")?.1.parse().ok());
    let added: SocketAddr = added.unwrap();
    let mut client = connect_to(added);

    // The port is closed so that it can be bound under another name, and a later failure undoes that.
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let named = |address| format!("[[listener]]\naddress = '{address}'\n");
    let both = [LISTENER, &named(added), &named(taken.local_addr().unwrap())].concat();
    broker.try_reload(&both).fails(422, "cannot listen on");
    connect_to(added);
    broker.reload(&[LISTENER, &named(added)].concat());
    connect_to(added);

    broker.reload("");
    assert!(TcpStream::connect(added).is_err());
    client.send("q", &[], "still connected");
    assert_eq!(Stomp::consumer(&broker, "q", &[]).texts(1), ["still connected"]);
}

#[test]
fn limits_change_for_open_and_new_connections() {
    let broker = Broker::with_settings("[limits]\nmessage_size = '1 MiB'\nsubscriptions = 1");
    let mut open = Stomp::consumer(&broker, "a", &[]);
    broker.reload("[limits]\nmemory = '64 MiB'\nmetadata = '32 MiB'\nsubscriptions = 2");
    let budgets = ["memory_limit", "metadata_limit"].map(|name| broker.statistic(name));
    assert_eq!(budgets, [64 << 20, 32 << 20]);
    open.subscribe("b", &[("id", "1")]);
    let third = open.round_trip("SUBSCRIBE", &[("id", "2"), ("destination", "c")], "");
    assert_refused(third, "the limit of 2");

    let (mut earlier, large) = (Stomp::connect(&broker), vec![b'x'; 6 << 20]);
    earlier.send("large", &[], &large);
    broker.reload("[limits]\nmessage_size = '1 KiB'");
    assert_eq!(try_send(&mut Stomp::connect(&broker), "large", [b'x'; 2048]).command, "ERROR");
    earlier.send("large", &[], &large);

    broker.reload("[limits]\nconnections = 1");
    let mut refused = Stomp::dial(&broker);
    refused.write("CONNECT", &[("accept-version", "1.2")], "");
    assert_refused(refused.expect("ERROR"), "the limit of 1 connections");
    earlier.send("q", &[], "still connected");
}

#[test]
fn a_lower_memory_limit_pages_out_what_had_been_kept_in_memory() {
    let broker = Broker::start();
    let mut producer = Stomp::connect(&broker);
    for _ in 0..12 {
        producer.send("q", &[], vec![b'x'; 512 << 10]);
    }
    // This expires after the queue's sweeps have passed over the earlier messages.
    producer.send("timer", &[("x-message-ttl", "400")], "");
    eventually("the sweeps have ended", || broker.depth("timer") == 0);
    assert!(broker.statistic("memory_used") > 6 << 20);
    broker.reload("[limits]\nmemory = '4 MiB'");
    eventually("messages are paged out", || broker.statistic("memory_used") < 3 << 20);
    producer.send("q", &[], "there is room");
    assert_eq!(Stomp::consumer(&broker, "q", &[("ack", "auto")]).texts(13)[12], "there is room");
}

#[test]
fn quotas_change_for_a_user_who_is_connected() {
    let users = Users::of(&[&["root", "--admin"]]);
    let quota = |keys: &str| format!("{}[quotas.'*']\n{keys}", users.setting());
    let broker = Broker::with_settings(&quota("destinations = 1\nstored = 1000"));
    let reload = |keys| {
        broker.write_settings(&quota(keys));
        let state = Api::of(&broker).as_user("root", PASSWORD).post("reload");
        assert_eq!(state["needs_restart"], json!([]));
    };
    let mut client = Stomp::connect_with(&broker, &login("root"));
    client.send("a", &[], "1");
    reload("");
    client.send("b", &[], [b'x'; 5000]);
    reload("stored = 4000");
    assert_refused(try_send(&mut client, "a", "2"), "quota on stored messages");
}

#[test]
fn origins_and_hosts_are_allowed_and_withdrawn() {
    let broker = Broker::start();
    let statuses = || {
        ["Host: mq.example\r\n", "Host: localhost\r\nOrigin: https://app.example\r\n"]
            .map(|headers| broker.get("/api/overview", headers)[9..12].to_owned())
    };
    broker.reload("allowed_hosts = ['mq.example']\nallowed_origins = ['https://app.example']");
    assert_eq!(statuses(), ["200", "200"]);
    broker.reload("");
    assert_eq!(statuses(), ["403", "403"]);
}

#[test]
fn bridges_are_added_changed_and_removed_and_the_others_stay_connected() {
    let (near, far) = (Broker::start(), Broker::start());
    let bridge = |name: &str, remote: &str| {
        let ends = format!("local = '/topic/{name}'\nremote = '{remote}'");
        let url = format!("url = 'amqp://{}'", far.address);
        format!("[[bridge]]\nname = '{name}'\ndirection = 'out'\n{url}\n{ends}\n")
    };
    let mut publisher = Stomp::connect(&near);
    let mut expect_across = |topic: &str, remote: &str| {
        publisher.send(&format!("/topic/{topic}"), &[], "1");
        eventually("the message has crossed", || far.depth(remote) == 1);
    };
    let connections = || Api::of(&far).column("connections", "id").as_array().unwrap().clone();
    near.reload(&bridge("stays", "kept"));
    expect_across("stays", "kept");
    let first = connections();
    near.reload(&(bridge("stays", "kept") + &bridge("changes", "old")));
    expect_across("changes", "old");
    near.reload(&(bridge("stays", "kept") + &bridge("changes", "new")));
    expect_across("changes", "new");
    near.reload(&bridge("stays", "kept"));
    eventually("only the first connection is left", || connections() == first);
    assert_eq!(Api::of(&near).column("bridges", "moved"), json!([1]));
}
