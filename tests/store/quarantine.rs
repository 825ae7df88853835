//! Tests that a running broker sets damaged messages aside and goes on.

use std::fs;
use std::os::unix::fs::FileExt;

use crate::common::{Broker, KIB, Stomp, eventually};
use crate::helpers::*;

/// Changes one bit of the only stored copy of `text`, and returns the text as it now is.
fn damage(broker: &Broker, text: &str) -> Vec<u8> {
    let find = |bytes: &[u8]| bytes.windows(text.len()).position(|it| it == text.as_bytes());
    let mut segments = read_segments(&broker.data_dir()).into_iter();
    let (name, at) = segments.find_map(|(name, bytes)| Some((name, find(&bytes)?))).unwrap();
    let mut damaged = text.as_bytes().to_vec();
    damaged[0] ^= 1;
    let file = fs::File::options().write(true).open(broker.data_dir().join(name)).unwrap();
    file.write_all_at(&damaged, at as u64).unwrap();
    damaged
}

fn set_aside(broker: &Broker) -> Vec<Vec<u8>> {
    let files = fs::read_dir(broker.data_dir().join("damaged")).unwrap();
    files.map(|file| fs::read(file.unwrap().path()).unwrap()).collect()
}

fn page(broker: &Broker, path: &str) -> String {
    broker.get(path, "Host: localhost\r\n")
}

#[test]
fn a_damaged_message_is_set_aside_and_reported_until_its_file_is_deleted() {
    // The damage is in the last write, in the newest segment, or in an older one.
    for (later, restarts) in [(0, 0), (1, 0), (1, 2)] {
        let mut broker = Broker::start();
        let bodies = &["before", "precious", "after"][..2 + later];
        let mut client = Stomp::connect(&broker);
        bodies.iter().for_each(|body| client.send("q", &[], body));
        (0..restarts).for_each(|_| broker.stop_and_restart());
        broker.kill();
        let damaged = damage(&broker, "precious");

        broker.restart();
        let mut consumer = Stomp::consumer(&broker, "q", &[]);
        consumer.send("q", &[], "new");
        let intact: Vec<_> =
            bodies.iter().filter(|it| **it != "precious").chain(&["new"]).collect();
        assert!(consumer.texts(intact.len()).iter().eq(intact.iter().copied()));
        broker.wait_for_log("set a damaged message aside queue=/queue/q number=1");
        let [raw] = &set_aside(&broker)[..] else { panic!("one message is set aside") };
        assert!(raw.windows(damaged.len()).any(|window| window == damaged));
        consumer.sync();
        assert_eq!(lines(&export(&broker.data_dir()), "message").len(), intact.len());
        consumer.disconnect();

        broker.stop_and_restart();
        assert_eq!(broker.depth("q"), intact.len() as u64);
        assert_eq!(broker.statistic("damaged"), 1);
        assert!(page(&broker, "/metrics").contains("damaged_messages 1\n"));
        assert!(page(&broker, "/healthz").contains("1 damaged message"));
        assert!(page(&broker, "/").contains("Stored data is damaged."));
        fs::remove_dir_all(broker.data_dir().join("damaged")).unwrap();
        eventually("the report has ended", || !page(&broker, "/healthz").contains("damaged"));
    }
}

#[test]
fn a_body_that_is_damaged_while_the_broker_runs_reaches_none_of_its_queues() {
    let broker = Broker::with_settings("[limits]\nmemory = '1 MiB'");
    let body = |n| format!("<message {n}>{}", "x".repeat(50 * KIB));
    let mut client = Stomp::connect(&broker);
    (0..60).for_each(|n| client.send("a,b", &[], body(n)));
    damage(&broker, "<message 50>");
    for queue in ["a", "b"] {
        let received = Stomp::consumer(&broker, queue, &[("ack", "auto")]).texts(59);
        assert!(received.into_iter().eq((0..60).filter(|n| *n != 50).map(body)));
        eventually("the queue is empty", || broker.depth(queue) == 0);
    }
    assert_eq!(set_aside(&broker).len(), 2);
}
