//! Tests of the settings file, environment variables and `ferrymq check`.

use crate::common::{Broker, Stomp, ferrymq};

/// Runs `ferrymq check` on a settings file, and returns its standard error if it fails.
fn check(file: impl AsRef<[u8]>, environment: &[(&str, &str)]) -> Result<(), String> {
    let path = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&path, file).unwrap();
    let mut command = ferrymq();
    command.args(["check", "--config"]).arg(path.path()).envs(environment.iter().copied());
    let output = command.output().unwrap();
    output.status.success().then_some(()).ok_or(String::from_utf8(output.stderr).unwrap())
}

#[test]
fn the_example_in_the_manual_is_valid_also_with_a_bom_and_crlf() {
    let manual = include_str!("../../docs/settings.md");
    let example = manual.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    assert!(example.contains("[[policy]]"));
    check(example, &[]).unwrap();
    check(format!("\u{feff}\r\n{}", example.replace('\n', "\r\n")), &[]).unwrap();
}

#[test]
fn a_mistake_is_reported_with_its_line_and_what_was_expected() {
    for (file, line, expected) in [
        ("\nin_memroy = true", 2, "expected one of `data_dir`, `in_memory`"),
        ("in_memory = 'yes'", 1, "expected a boolean"),
        ("[limits]\n\nmemory = 'lots'", 3, "expected"),
        ("[limits]\nmessage_size = '3 GiB'", 2, "expected at most 1.0 GiB"),
        ("[limits]\nnesting = 100000", 2, "expected a number from 4 to 128"),
        ("[limits]\nsend_wait = 30", 2, "expected a duration"),
        ("[[listener]]\naddress = '5672'", 2, "expected a host and port"),
        ("[[listener]]\naddress = '127.0.0.1:0'\ndialect = 'kafka'", 3, "`rabbitmq`"),
        ("[[policy]]\nqueues = 'a'\n[[policy]]\nmax_messages = 1", 3, "expected `queues` or"),
        ("[[policy]]\ntopics = 'a'\nidle_timeout = '1m'", 1, "removes no subscription"),
        ("[[policy]]\nqueues = '/topic/a'", 2, "expected one queue name"),
        ("[[policy]]\nqueues = 'a'\nmax_failures = 0", 3, "expected a nonzero"),
        ("[[policy]]\nqueues = 'a'\nexpiry_queue = 'b.>'", 3, "expected no wildcards"),
        ("[[policy]]\nqueues = 'orders*'", 2, "a wildcard is a whole word"),
        ("[[policy]]\ntopics = 'prices.> '", 2, "expected no space"),
        ("\ntopics = ['/queue/a']", 2, "expected one topic name"),
    ] {
        let error = check(file, &[]).unwrap_err();
        assert!(error.contains(&format!("line {line},")) && error.contains(expected), "{error}");
    }
    assert!(check(b"\xff\xfea\0", &[]).unwrap_err().contains("UTF-8"));
    for path in ["~/mq", ""] {
        let error = check(format!("data_dir = '{path}'"), &[]).unwrap_err();
        assert!(error.contains(&format!("relative to this file, found {path:?}")), "{error}");
    }
}

#[test]
fn the_environment_overrides_the_file_and_is_checked_too() {
    let exposed = "http = '0.0.0.0:0'";
    assert!(check(exposed, &[]).unwrap_err().contains("--allow-anonymous"));
    check(exposed, &[("FERRYMQ_HTTP", "localhost:0")]).unwrap();
    check(exposed, &[("FERRYMQ_ALLOW_ANONYMOUS", "yes")]).unwrap();
    let allowed = format!("{exposed}\nallow_anonymous = true");
    check(allowed, &[("FERRYMQ_ALLOW_ANONYMOUS", "false")]).unwrap_err();
    check("", &[("FERRYMQ_LIMITS_MEMORY", "1 GiB"), ("FERRYMQ_LIMITS_NESTING", "8")]).unwrap();
    let error = check("", &[("FERRYMQ_LIMITS_MEMROY", "1 GiB")]).unwrap_err();
    assert!(error.contains("FERRYMQ_LIMITS_MEMROY: unknown field"), "{error}");
}

#[test]
fn a_bare_name_is_a_topic_only_where_the_settings_say_so() {
    let broker = Broker::with_settings("topics = ['news', 'prices.>']");
    let mut consumer = Stomp::consumer(&broker, "/topic/>", &[]);
    let mut producer = Stomp::connect(&broker);
    ["news", "other", "prices.gold"].iter().for_each(|name| producer.send(name, &[], name));
    assert_eq!(consumer.texts(2), ["news", "prices.gold"]);
}

#[test]
fn a_later_policy_overrides_only_what_it_sets() {
    let broker = Broker::with_settings(
        "[[policy]]\nqueues = '>'\nmax_messages = 1\ndefault_content_type = 'text/csv'\n\
         [[policy]]\nqueues = 'wide.*'\nmax_messages = 2",
    );
    let mut client = Stomp::connect(&broker);
    ["a", "b"].iter().for_each(|body| client.send("wide.x", &[], body));
    client.subscribe("wide.x", &[]);
    assert_eq!(client.receive().header("content-type"), Some("text/csv"));
    assert_eq!(client.round_trip("SEND", &[("destination", "wide.x")], "c").command, "ERROR");
}
