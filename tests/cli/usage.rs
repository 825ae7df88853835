//! Tests how the commands find the broker, log in and print help.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

use crate::common::{Broker, ferrymq};
use crate::helpers::{CommandOutput, command_at, run};

const COMMANDS: [&[&str]; 7] = [
    &["send", "q", "x"],
    &["receive", "q"],
    &["queues"],
    &["browse", "q"],
    &["purge", "q"],
    &["replay", "q"],
    &["status"],
];

#[test]
fn the_error_for_an_unreachable_broker_suggests_a_fix() {
    // This socket reserves a port on which nothing listens.
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&"127.0.0.1:0".parse::<std::net::SocketAddr>().unwrap().into()).unwrap();
    let port = socket.local_addr().unwrap().as_socket().unwrap();
    let broker = Broker::start();
    for arguments in COMMANDS {
        run(&mut command_at(port, port, arguments), "")
            .fails(3, "start a broker with `ferrymq serve`");
        run(&mut command_at(broker.http, broker.address, arguments), "")
            .fails(3, "check the scheme");
    }
}

#[test]
fn a_login_needs_no_password_on_the_command_line_and_none_is_shown() {
    let broker = Broker::start();
    let mut add = ferrymq();
    add.args(["user", "add", "shop", "--send", "q", "--consume", "q", "--data-dir"]);
    run(add.arg(broker.data_dir()).stdin(Stdio::piped()).stdout(Stdio::null()), "s3cret:/@\n")
        .bytes();
    let file = broker.data_dir().with_file_name("password");
    fs::write(&file, "\u{feff}s3cret:/@\r\n").unwrap();
    let as_shop = |arguments: &[&str], password| {
        run(broker.client(arguments).args(["--user", "shop"]).env("FERRYMQ_PASSWORD", password), "")
    };

    broker
        .run(&["send", "q", "x", "-u", "shop", "--password-file", file.to_str().unwrap()])
        .bytes();
    assert_eq!(as_shop(&["browse", "q", "--json"], "s3cret:/@").json().len(), 1);
    assert_eq!(as_shop(&["receive", "q"], "s3cret:/@").text(), "x\n");
    as_shop(&["send", "other", "x"], "s3cret:/@").fails(4, "other");
    as_shop(&["purge", "q"], "s3cret:/@").fails(4, "manage");
    let in_url = format!("http://shop:s3cret%3A%2F%40@{}", broker.http);
    run(broker.client(&["queues"]).env("FERRYMQ_API", in_url), "").bytes();
    assert_eq!(broker.run(&["status", "--json"]).json(), [json!({"ready": true})]);
    broker.run(&["queues", "--user", "shop"]).fails(2, "FERRYMQ_PASSWORD");

    for arguments in [&["send", "q", "x"][..], &["queues"]] {
        broker.run(arguments).fails(4, "--user");
        let wrong = as_shop(arguments, "s3cret").fails(4, "refused the login");
        let mut malformed = broker.client(arguments);
        let url = |scheme| format!("{scheme}://shop:s3cret/x@{}", broker.address);
        malformed.env("FERRYMQ_URL", url("amqp")).env("FERRYMQ_API", url("http"));
        let (refused, help) =
            (run(&mut malformed, "").fails(2, ""), run(malformed.arg("--help"), ""));
        assert!(!(wrong.stderr() + &refused.stderr() + &help.text()).contains("s3cret"));
    }
}

#[test]
fn each_command_has_examples_and_completions() {
    let text =
        |arguments: &[&str]| CommandOutput(ferrymq().args(arguments).output().unwrap()).text();
    let script = text(&["completions", "bash"]);
    for name in COMMANDS.map(|arguments| arguments[0]) {
        assert!(text(&[name, "--help"]).contains(&format!("Examples:\n  ferrymq {name}")));
    }
    let complete = "COMP_WORDS=(ferrymq receive --sel); COMP_CWORD=2; \
        _ferrymq ferrymq --sel receive; echo ${COMPREPLY[@]}";
    let mut bash = std::process::Command::new("bash");
    let completed = run(bash.stdin(Stdio::piped()).stdout(Stdio::piped()), script + complete);
    assert_eq!(completed.text(), "--selector\n");
}

#[test]
fn the_json_log_format_covers_startup_and_fatal_errors() {
    let mut broker = Broker::start();
    let start = |broker: &Broker| {
        let mut command = broker.command();
        command.args(["--log-format", "json"]).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.spawn().unwrap()
    };
    let parse = |line: &str| serde_json::from_str::<Value>(line).unwrap();
    let second = CommandOutput(start(&broker).wait_with_output().unwrap()).fails(1, "");
    assert_eq!(parse(&second.stderr())["level"], "ERROR");

    broker.kill();
    let mut serving = start(&broker);
    let lines =
        BufReader::new(serving.stdout.take().unwrap()).lines().map(|line| parse(&line.unwrap()));
    assert!(lines.into_iter().any(|line| line["message"].as_str().unwrap().starts_with("ready")));
    serving.kill().unwrap();
    let log = CommandOutput(serving.wait_with_output().unwrap()).stderr();
    let recovered = log.lines().map(parse).find(|line| line["message"] == "recovered the journal");
    assert_eq!(recovered.unwrap()["messages"], 0);
}
