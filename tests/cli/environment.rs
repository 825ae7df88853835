//! Tests of the flags and environment variables that replace the settings file in a container.

use crate::common::{Broker, ferrymq};
use crate::helpers::{CommandOutput, run};

#[test]
fn allowed_hosts_and_origins_come_from_a_flag_a_variable_or_the_file_in_that_order() {
    let settings = "allowed_hosts = ['file.example']\nallowed_origins = ['https://file.example']";
    let mut broker = Broker::with_settings(settings);
    let assert_allows = |broker: &Broker, expected: &[&str]| {
        for name in ["file", "variable", "flag", "second"] {
            let status = if expected.contains(&name) { "200" } else { "403" };
            for headers in [
                format!("Host: {name}.example\r\n"),
                format!("Host: localhost\r\nOrigin: https://{name}.example\r\n"),
            ] {
                assert_eq!(&broker.get("/api/overview", &headers)[9..12], status, "{headers}");
            }
        }
    };
    assert_allows(&broker, &["file"]);

    let variables = [
        ("FERRYMQ_ALLOWED_HOSTS", "variable.example, second.example"),
        ("FERRYMQ_ALLOWED_ORIGINS", "https://variable.example, https://second.example"),
    ];
    broker.kill();
    broker.restart_with(|command| command.envs(variables));
    assert_allows(&broker, &["variable", "second"]);

    let flags = ["--allowed-hosts=flag.example", "--allowed-origins=https://flag.example"];
    broker.kill();
    broker.restart_with(|command| command.envs(variables).args(flags));
    assert_allows(&broker, &["flag"]);

    for flag in ["--allowed-hosts=*", "--allowed-origins=app.example"] {
        CommandOutput(ferrymq().args(["check", flag]).output().unwrap()).fails(2, "wildcard");
    }
}

#[test]
fn client_commands_find_the_broker_through_its_listen_variables() {
    let broker = Broker::start();
    for host in ["127.0.0.1", "localhost", "0.0.0.0", "[::]"] {
        let with_variables = |arguments: &[&str]| {
            let mut command = broker.client(arguments);
            command.env_remove("FERRYMQ_API").env_remove("FERRYMQ_URL");
            command.env("FERRYMQ_HTTP", format!("{host}:{}", broker.http.port()));
            command.env("FERRYMQ_LISTEN", format!("{host}:{0},{host}:{0}", broker.address.port()));
            run(&mut command, "")
        };
        with_variables(&["send", "orders", host]).bytes();
        assert_eq!(with_variables(&["status", "--json"]).json()[0]["ready"], true);
        assert_eq!(with_variables(&["queues", "--json"]).json()[0]["name"], "orders");
        assert_eq!(with_variables(&["receive", "orders"]).text().trim(), host);
    }
}

#[test]
fn the_clients_own_variable_wins_and_a_bad_address_is_named() {
    let broker = Broker::start();
    for bad in ["8161", "127.0.0.1:0"] {
        let mut status = broker.client(&["status"]);
        run(status.env("FERRYMQ_HTTP", bad), "").bytes();
        run(status.env_remove("FERRYMQ_API"), "").fails(2, "FERRYMQ_HTTP: expected a host and");
    }
}
