//! Tests of repeating and cron schedules: their messages, and how they survive a restart.

use std::collections::BTreeSet;
use std::fs;
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use crate::api::Api;
use crate::common::{Broker, Frame, Headers, KIB, Stomp, eventually, ferrymq};

pub(crate) const DELAY: &str = "AMQ_SCHEDULED_DELAY";
pub(crate) const PERIOD: &str = "AMQ_SCHEDULED_PERIOD";
pub(crate) const REPEAT: &str = "AMQ_SCHEDULED_REPEAT";
const CRON: &str = "AMQ_SCHEDULED_CRON";

pub(crate) const HOURLY: Headers = &[(PERIOD, "3600000"), (REPEAT, "-1")];

pub(crate) fn schedules(api: &Api) -> Vec<Value> {
    api.get("schedules")["items"].as_array().unwrap().clone()
}

pub(crate) fn wait_until_all_end(api: &Api) {
    eventually("every schedule has ended", || schedules(api).is_empty());
}

fn number(frame: &Frame, header: &str) -> i64 {
    frame.header(header).unwrap().parse().unwrap()
}

#[test]
fn each_firing_is_a_new_message_that_can_be_forwarded() {
    let broker = Broker::start();
    let (api, mut client) = (Api::of(&broker), Stomp::consumer(&broker, "q", &[]));
    let timing = [(DELAY, "30"), (PERIOD, "20"), (REPEAT, "2")];
    let own =
        [("colour", "red"), ("_AMQ_DUPL_ID", "d"), ("expiration", "60000"), ("timestamp", "5")];
    // The second send is a duplicate, and starts no schedule.
    (0..2).for_each(|_| client.send("q", &[&timing[..], &own].concat(), "tick"));
    let firings = [(); 3].map(|()| client.receive());
    wait_until_all_end(&api);
    client.expect_silence();

    let distinct =
        |name| firings.iter().map(|it| it.header(name).unwrap()).collect::<BTreeSet<_>>();
    assert_eq!((distinct("message-id").len(), distinct("scheduledJobId").len()), (3, 1));
    for firing in &firings {
        assert_eq!((firing.text(), firing.header("colour")), ("tick", Some("red")));
        assert_eq!(number(firing, "expires") - number(firing, "timestamp"), 60_000);
    }
    let headers: Vec<_> =
        firings[0].headers.iter().map(|(name, value)| (&**name, &**value)).collect();
    Stomp::connect(&broker).send(
        "forwarded",
        &[&[("destination", "forwarded")], &headers[..]].concat(),
        "tick",
    );
    assert_eq!((api.get("queues/forwarded")["ready"].clone(), schedules(&api)), (json!(1), vec![]));
}

#[test]
fn a_firing_goes_to_the_subscriptions_that_exist_then() {
    let broker = Broker::with_settings("in_memory = true");
    let api = Api::of(&broker);
    Stomp::connect(&broker).send("/topic/t", &[(CRON, "* * * * * *")], "each second");
    eventually("it has fired", || schedules(&api)[0]["fired"] != 0);
    let mut late = Stomp::consumer(&broker, "/topic/t", &[]);
    assert_eq!(late.receive().text(), "each second");
}

#[test]
fn unused_headers_make_no_schedule_and_invalid_ones_are_refused() {
    let broker = Broker::start();
    Stomp::connect(&broker).send("q", &[(CRON, ""), (PERIOD, "0"), (REPEAT, "0")], "once");
    assert_eq!(broker.depth("q"), 1);
    for (name, value, why) in [
        (PERIOD, "often", "AMQ_SCHEDULED_PERIOD must be a number"),
        (REPEAT, "NaN", "AMQ_SCHEDULED_REPEAT must be a number"),
        (CRON, "* *", "is not valid"),
        (CRON, "0 0 31 4 *", "matches no date"),
    ] {
        let error =
            Stomp::connect(&broker).round_trip("SEND", &[("destination", "q"), (name, value)], "");
        assert!(error.header("message").unwrap().contains(why), "{error:?}");
    }
    assert_eq!((broker.depth("q"), schedules(&Api::of(&broker))), (1, vec![]));
}

#[test]
fn a_transaction_starts_its_schedules_when_it_commits() {
    // The transaction is large enough for its other messages to be paged out.
    let mut broker = Broker::with_settings("[limits]\nmemory = '4 MiB'");
    let (api, mut client) = (Api::of(&broker), Stomp::connect(&broker));
    for (end, expected) in [("ABORT", 0), ("COMMIT", 2)] {
        let transaction = [("transaction", "t")];
        client.request("BEGIN", &transaction, "");
        (0..10).for_each(|_| client.send("a", &transaction, "x".repeat(100 * KIB)));
        client.send("a,/topic/t::s", &[HOURLY, &transaction].concat(), "tick");
        client.send("a", &transaction, "last");
        assert_eq!(schedules(&api).len(), 0);
        client.request(end, &transaction, "");
        assert_eq!(schedules(&api).len(), expected);
    }
    let before = schedules(&api);
    broker.crash_and_restart();
    assert_eq!(schedules(&Api::of(&broker)), before);
    assert_eq!(broker.depth("a"), 11);
}

#[test]
fn crashes_neither_lose_nor_double_a_firing() {
    let mut broker = Broker::start();
    let mut client = Stomp::connect(&broker);
    // The journal stores the large body once, and refers to it as the schedule progresses.
    let sizes = [("small", 10), ("large", 20 * KIB)];
    for (queue, size) in sizes {
        (0..5)
            .for_each(|_| client.send(queue, &[(PERIOD, "10"), (REPEAT, "59")], "x".repeat(size)));
    }
    for wait in [35, 80, 5, 120, 60] {
        sleep(Duration::from_millis(wait));
        broker.crash_and_restart();
    }
    wait_until_all_end(&Api::of(&broker));
    broker.stop_and_restart();
    assert_eq!(schedules(&Api::of(&broker)).len(), 0);
    for (queue, size) in sizes {
        assert_eq!(broker.depth(queue), 300);
        let bodies = Stomp::consumer(&broker, queue, &[]).texts(300);
        assert!(bodies.iter().all(|body| *body == "x".repeat(size)));
    }
}

#[test]
fn missed_firings_are_not_made_up_for() {
    let mut broker = Broker::start();
    Stomp::connect(&broker).send("q", &[(PERIOD, "100"), (REPEAT, "-1")], "tick");
    broker.kill();
    sleep(Duration::from_millis(1000));
    broker.restart();
    let mut consumer = Stomp::consumer(&broker, "q", &[]);
    let times = [(); 6].map(|()| number(&consumer.receive(), "timestamp"));
    // A late firing may be followed closely by one that is on time, but never by two.
    assert!(times.windows(3).all(|three| three[2] - three[0] >= 100), "{times:?}");
}

#[test]
fn schedules_survive_an_export_and_a_cancellation_survives_a_crash() {
    let mut broker = Broker::start();
    let (api, mut client) = (Api::of(&broker), Stomp::connect(&broker));
    client.send("q", &[HOURLY, &[(DELAY, "1")]].concat(), "x".repeat(20 * KIB));
    client.send("/topic/t", &[(CRON, "0 0 29 2 *"), ("persistent", "false")], "kept");
    client.send("q", HOURLY, "cancelled");
    eventually("the first has fired", || broker.depth("q") == 1);
    let mut before = schedules(&api);
    let path = format!("schedules/{}", before.pop().unwrap()["id"].as_str().unwrap());
    api.call("DELETE", &path, "").ok();
    api.call("DELETE", &path, "").fails(404, "no schedule");
    assert_eq!((&before[0]["fired"], &before[1]["persistent"]), (&json!(1), &json!(false)));
    broker.kill();

    let (data, export) = (broker.data_dir(), broker.data_dir().with_file_name("export"));
    let store = |verb| {
        let mut command = ferrymq();
        command.args(["store", verb, "--data-dir"]).arg(&data);
        command
    };
    assert!(store("export").arg(&export).output().unwrap().status.success());
    fs::remove_dir_all(&data).unwrap();
    let imported = store("import").arg(&export).output().unwrap();
    assert!(imported.status.success(), "{imported:?}");
    broker.restart();
    assert_eq!((schedules(&Api::of(&broker)), broker.depth("q")), (before, 1));
}

#[test]
fn the_command_line_lists_and_cancels_schedules() {
    let broker = Broker::start();
    let mut client = Stomp::connect(&broker);
    ["a", "b", "b", "/topic/b"].into_iter().for_each(|to| client.send(to, HOURLY, ""));
    let run = |arguments: &[&str]| {
        let url = format!("http://{}", broker.http);
        let output = ferrymq().args(arguments).args(["--api", &url]).output().unwrap();
        (output.status.success(), String::from_utf8(output.stdout).unwrap())
    };
    let (_, table) = run(&["schedules", "queue/A"]);
    let [_, row] = table.lines().collect::<Vec<_>>()[..] else { panic!("{table}") };
    assert!(row.contains("/queue/a") && row.contains("every 1h"), "{row}");
    let id = row.split_whitespace().next().unwrap();
    assert_eq!(run(&["unschedule", id]), (true, "cancelled 1 schedule\n".into()));
    assert!(!run(&["unschedule", id]).0 && !run(&["unschedule"]).0);
    assert_eq!(run(&["unschedule", "--to", "b"]), (true, "cancelled 2 schedules\n".into()));
    assert_eq!(Api::of(&broker).column("schedules", "destination"), json!(["/topic/b"]));
}
