//! Tests of starting and stopping the binary, of its ports, and of its log.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::common::{Broker, Stomp, Users, eventually, ferrymq};

fn failure_stderr(output: Output) -> String {
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(output.stdout, b"");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn sigterm_and_sigint_stop_the_broker_cleanly_and_notify_clients() {
    for signal in [Signal::TERM, Signal::INT] {
        let mut broker = Broker::start();
        let mut client = Stomp::connect(&broker);
        assert!(broker.stop_with(signal).success());
        assert!(client.expect("ERROR").text().contains("shutting down"));
    }
}

#[test]
fn sighup_is_logged_and_drops_no_client() {
    let mut broker = Broker::start();
    let mut client = Stomp::connect(&broker);
    for count in 1..=2 {
        broker.signal(Signal::HUP);
        eventually("the signal is logged", || {
            broker.log().matches("reloaded the settings").count() == count
        });
        client.send("a", &[], "still connected");
    }
    assert!(broker.stop_with(Signal::TERM).success());
}

#[test]
fn sighup_does_not_end_a_broker_that_is_still_starting() {
    // Reading the settings from a pipe blocks the thread that would go on to recover the journal.
    let temp_dir = tempfile::tempdir().unwrap();
    let (pipe, log) = (temp_dir.path().join("settings"), temp_dir.path().join("log"));
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let mut command = ferrymq();
    command.args(["serve", "--listen=127.0.0.1:0", "--http=127.0.0.1:0", "--config"]).arg(&pipe);
    command.stdout(Stdio::piped()).stderr(File::create(&log).unwrap());
    let mut broker = command.spawn().unwrap();
    let mut settings = File::options().write(true).open(&pipe).unwrap();
    kill_process(Pid::from_child(&broker), Signal::HUP).unwrap();
    writeln!(settings, "data_dir = 'data'").unwrap();
    drop(settings);
    let mut lines = BufReader::new(broker.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().starts_with("ready")));
    eventually("the signal is acted on", || {
        fs::read_to_string(&log).unwrap().contains("only a regular file can be read again")
    });
    kill_process(Pid::from_child(&broker), Signal::TERM).unwrap();
    assert!(broker.wait().unwrap().success());
}

#[test]
#[should_panic(expected = "the log has a panic: panicked at src/router/mod.rs")]
fn the_harness_fails_a_test_whose_broker_has_panicked() {
    let mut broker = Broker::start();
    let mut log = File::options().append(true).open(broker.log_file()).unwrap();
    writeln!(log, "thread 'tokio-rt-worker' (7) panicked at src/router/mod.rs:1:1:").unwrap();
    broker.crash_and_restart();
}

#[test]
fn a_second_broker_on_the_data_directory_is_refused() {
    let broker = Broker::start();
    assert!(failure_stderr(broker.command().output().unwrap()).contains("another broker is using"));
    Stomp::connect(&broker).send("a", &[], "the first carries on");
}

#[test]
fn a_busy_port_is_named() {
    let broker = Broker::start();
    let address = broker.address.to_string();
    let output = ferrymq().args(["serve", "--in-memory", "--listen", &address]).output().unwrap();
    assert!(failure_stderr(output).contains(&format!("cannot listen on {address}")));
}

#[test]
fn an_address_beyond_loopback_needs_allow_anonymous() {
    for flag in ["--listen", "--http"] {
        let output = ferrymq().args(["serve", "--in-memory", flag, "0.0.0.0:0"]).output().unwrap();
        assert!(failure_stderr(output).contains("--allow-anonymous"));
        let allowed = ferrymq().args(["check", flag, "0.0.0.0:0", "--allow-anonymous"]).output();
        assert!(allowed.unwrap().status.success());
    }
}

#[test]
fn users_beyond_loopback_need_a_certificate_or_explicit_plain_text() {
    let (users, file) = (Users::of(&[&["ann"]]), tempfile::NamedTempFile::new().unwrap());
    let check = |settings: &str, flags: &[&str], variables: &[(&str, &str)]| {
        fs::write(&file, users.setting() + settings).unwrap();
        let mut command = ferrymq();
        command.args(["check", "--config"]).arg(file.path()).args(flags);
        command.envs(variables.iter().copied()).output().unwrap()
    };
    let (in_file, variable) = ("[tls]\nplaintext = 'always'", [("FERRYMQ_PLAINTEXT", "always")]);
    for exposed in ["--listen=0.0.0.0:0", "--listen=127.0.0.1:0,[::]:0", "--http=0.0.0.0:0"] {
        for refused in [
            check("", &[exposed], &[]),
            check("", &[exposed, "--allow-anonymous"], &[]),
            check(in_file, &[exposed, "--plaintext=loopback"], &variable),
        ] {
            assert!(failure_stderr(refused).contains("--plaintext always"));
        }
        assert!(check("", &[exposed, "--plaintext=always"], &[]).status.success());
        assert!(check("", &[exposed], &variable).status.success());
        assert!(check(in_file, &[exposed], &[]).status.success());
    }
    assert!(check("", &["--listen=127.0.0.1:0"], &[]).status.success());
    assert!(failure_stderr(check("", &["--plaintext=never"], &[])).contains("no certificate"));
}

#[test]
fn an_in_memory_broker_writes_no_files_and_keeps_no_messages() {
    let mut broker = Broker::with_settings("in_memory = true");
    Stomp::connect(&broker).send("a", &[], "lost");
    broker.stop_and_restart();
    Stomp::consumer(&broker, "a", &[]).expect_silence();
    assert!(!broker.data_dir().exists());
}

#[test]
fn stomp_frames_in_an_http_body_on_a_messaging_port_are_not_executed() {
    let broker = Broker::start();
    let frames = "CONNECT\n\n\0SEND\ndestination:a\n\nsmuggled\0";
    let mut stream = TcpStream::connect(broker.address).unwrap();
    write!(stream, "POST / HTTP/1.1\r\nContent-Length: {}\r\n\r\n{frames}", frames.len()).unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    assert!(response.starts_with("HTTP/1.1 400"), "{response}");
    Stomp::consumer(&broker, "a", &[]).expect_silence();
}

#[test]
fn the_http_port_takes_only_its_own_hosts_and_origins() {
    let settings = "allowed_hosts = ['mq.example']\nallowed_origins = ['https://app.example']";
    let broker = Broker::with_settings(settings);
    for (headers, status) in [
        ("Host: localhost:8161\r\n", "200"),
        ("Host: [::1]:8161\r\nOrigin: http://127.0.0.1:3000\r\n", "200"),
        ("Host: mq.example\r\nOrigin: http://mq.example\r\n", "200"),
        ("Host: localhost\r\nOrigin: https://app.example\r\n", "200"),
        ("Host: rebound.example\r\n", "403"),
        ("Host: localhost\r\nOrigin: https://localhost.example\r\n", "403"),
        ("Host: localhost\r\nOrigin: null\r\n", "403"),
    ] {
        assert_eq!(&broker.get("/api/overview", headers)[9..12], status, "{headers}");
    }
}

#[test]
fn a_peer_that_does_not_log_in_is_dropped() {
    let broker = Broker::with_settings("[limits]\nlogin_time = '300ms'");
    let (mut mute, mut slow) = (Stomp::dial(&broker), Stomp::dial(&broker));
    slow.write_bytes("CONNECT\naccept-ver");
    assert!(slow.expect("ERROR").text().contains("no login within the limit of 300ms"));
    assert!(mute.read().is_none());
}

#[test]
fn the_log_says_why_each_connection_closed_in_one_line() {
    let broker = Broker::start();
    Stomp::connect(&broker).disconnect();
    broker.wait_for_log("closed: the client disconnected");
    Stomp::connect(&broker).write_bytes("SEND\ndestin");
    broker.wait_for_log("closed: the client closed its socket in the middle of a frame");
    Stomp::connect(&broker).round_trip("SEND", &[("destination", "a\\nFORGED")], "");
    broker.wait_for_log(r#"closed: the address "a\nFORGED" has a control character"#);
}
