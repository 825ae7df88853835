//! Fuzzes STOMP connections of every version and dialect with generated frame sequences. Besides
//! the invariants of [scenario], every receipt must arrive in order, and no frame may follow an
//! `ERROR`.

use std::collections::VecDeque;

use bytes::BytesMut;
use ferrymq_jms::Limits;
use ferrymq_stomp::frame::{Command, Decoder, Version, Writer};
use ferrymq_stomp::{Connection, Dialect};

use crate::choices::Choices;
pub(super) use crate::choices::random_seeds as seeds;
use crate::samples::limits;
use crate::scenario::{self, FuzzClient, MessageTracker, QUEUES};

pub(super) const DICTIONARY: &str = "";

const OTHER_ADDRESSES: [&str; 9] = [
    "/topic/t",
    "/topic/t",
    "t",
    "/topic/>",
    "t::q",
    "/temp-queue/x",
    "/temp-topic/x",
    "/queue/a,/topic/t",
    "/remote-temp-queue/gone",
];

/// Headers that do not allow a queue to drop the message.
const LOSSLESS_HEADERS: [&str; 7] = [
    "persistent:false",
    "priority:9",
    "JMSXGroupID:g",
    "JMSXGroupSeq:-1",
    "n:1",
    "AMQ_SCHEDULED_DELAY:1000",
    "reply-to:/temp-queue/x",
];
const LOSSY_HEADERS: [&str; 3] = ["expiration:100", "_AMQ_DUPL_ID:d", "_AMQ_LVQ_NAME:l"];
const SUBSCRIBE_HEADERS: [&str; 12] = [
    "prefetch-count:1",
    "consumer-window-size:0",
    "selector:n=1",
    "browser:true",
    "exclusive:true",
    "activemq.exclusive:true",
    "no-local:true",
    "durable-subscription-name:d",
    "durable:true",
    "auto-delete:false",
    "x-queue-name:q",
    "subscription-type:MULTICAST",
];

pub(super) fn check(input: &[u8]) {
    scenario::check::<Client>(input);
}

struct Client {
    version: Version,
    decoder: Decoder,
    /// Each outstanding receipt id, with the number of the message that the broker must keep once
    /// it sends that receipt.
    awaited: VecDeque<(u32, Option<u32>)>,
    receipts: u32,
    /// The headers that acknowledge each received `MESSAGE`.
    received: Vec<Vec<(&'static str, String)>>,
    /// The last `reply-to` received, which may be another connection's temporary queue.
    reply_to: String,
    transactions: Vec<usize>,
    last_command: Option<Command>,
}

fn add_headers(frame: &mut Writer<'_>, lines: &[&str], choices: &mut Choices<'_>, count: usize) {
    for _ in 0..count {
        let (name, value) =
            choices.pick(lines).split_once(':').expect("a sample header has a colon");
        frame.header(name, value);
    }
}

impl Client {
    fn connect(&self, choices: &mut Choices<'_>, wire: &mut Vec<u8>) {
        let mut frame = Writer::new(wire, self.version, Command::Connect);
        frame.header("accept-version", self.version.name());
        let lines = ["client-id:one", "client-id:two", "client-id:two", "heart-beat:100,100"];
        add_headers(&mut frame, &lines, choices, 1);
        if choices.one_in(64) {
            frame.header("login", "stranger");
        }
        frame.end();
    }

    fn address(&self, choices: &mut Choices<'_>) -> &str {
        match choices.below(16) {
            0..4 => QUEUES[0],
            4..8 => choices.pick(&QUEUES),
            8..15 => choices.pick(&OTHER_ADDRESSES),
            _ => &self.reply_to,
        }
    }
}

impl FuzzClient for Client {
    fn start(
        choices: &mut Choices<'_>,
        wire: &mut Vec<u8>,
    ) -> (Self, Box<dyn ferrymq_jms::Connection>) {
        let dialects = [Dialect::Default, Dialect::ActiveMq, Dialect::Artemis, Dialect::RabbitMq];
        let (version, dialect) = (choices.pick(&Version::ALL), choices.pick(&dialects));
        let decoder = Decoder::new(version, &Limits::default());
        let (awaited, receipts, received, transactions, last_command) = Default::default();
        let reply_to = OTHER_ADDRESSES[0].into();
        let client = Self {
            version,
            decoder,
            awaited,
            receipts,
            received,
            reply_to,
            transactions,
            last_command,
        };
        if !choices.one_in(32) {
            client.connect(choices, wire);
        }
        (client, Box::new(Connection::new(limits(), dialect, 0)))
    }

    fn write_frame(
        &mut self,
        choices: &mut Choices<'_>,
        tracker: &mut MessageTracker,
        wire: &mut Vec<u8>,
    ) {
        let command = match choices.below(64) {
            0..20 => Command::Send,
            20..30 => Command::Subscribe,
            30..37 => Command::Ack,
            37..46 => Command::Nack,
            46..51 => Command::Unsubscribe,
            51..57 => Command::Begin,
            57..60 => Command::Commit,
            60..62 => Command::Abort,
            62 => choices.pick(&[Command::Disconnect, Command::Disconnect, Command::Message]),
            _ => return self.connect(choices, wire),
        };
        // A frame for a transaction that is not open ends the connection, so such frames are rare.
        let open = self.transactions.iter().nth_back(choices.below(2)).or(self.transactions.last());
        let open = open.copied().or_else(|| choices.one_in(16).then_some(0));
        let (command, transaction) = match (command, open) {
            (Command::Begin, _) | (Command::Commit | Command::Abort, None) => {
                (Command::Begin, Some(*self.transactions.push_mut(choices.below(8))))
            }
            (Command::Commit | Command::Abort, _) => {
                self.transactions.retain(|other| Some(*other) != open);
                (command, open)
            }
            _ => (command, open.filter(|_| choices.one_in(2))),
        };
        let frame = &mut Writer::new(wire, self.version, command);
        if let Some(transaction) = transaction {
            frame.number("transaction", transaction);
        }
        let (mut body, mut retained, count) = (String::new(), None, choices.below(3));
        match command {
            Command::Send => {
                let (to, is_lossy) = (self.address(choices), choices.one_in(4));
                let number;
                (number, body) = tracker.next_body(choices);
                add_headers(frame.header("destination", to), &LOSSLESS_HEADERS, choices, count);
                add_headers(frame, &LOSSY_HEADERS, choices, is_lossy.into());
                retained =
                    (QUEUES.contains(&to) && !is_lossy && transaction.is_none()).then_some(number);
            }
            Command::Subscribe | Command::Unsubscribe => {
                let ack = choices.pick(&["client", "client-individual", "auto"]);
                tracker.may_consume |= ack == "auto";
                frame.header("destination", self.address(choices)).header("ack", ack);
                if !choices.one_in(16) {
                    frame.number("id", choices.below(4));
                }
                add_headers(frame, &SUBSCRIBE_HEADERS, choices, count);
            }
            Command::Ack | Command::Nack => {
                tracker.may_consume |= command == Command::Ack;
                let stale = vec![("id", "0.0".into())];
                for (name, value) in
                    self.received.iter().nth_back(choices.below(4)).unwrap_or(&stale)
                {
                    frame.header(name, value);
                }
                frame.display("requeue", count < 2);
            }
            _ => {}
        }
        if !choices.one_in(3) {
            self.receipts += 1;
            self.awaited.push_back((self.receipts, retained));
            frame.number("receipt", self.receipts);
        }
        frame.body(body.as_bytes());
    }

    fn read_frames(&mut self, wire: &mut BytesMut, tracker: &mut MessageTracker) {
        while let Some(frame) = self.decoder.decode(wire).expect("we write valid STOMP") {
            match (self.last_command.replace(frame.command()), frame.command()) {
                (Some(Command::Error), _) => panic!("{frame:?} follows an ERROR"),
                (None, Command::Connected) | (_, Command::Error) => {}
                (Some(_), Command::Receipt) => {
                    let (receipt, retained) =
                        self.awaited.pop_front().expect("the client asked for this receipt");
                    assert_eq!(frame.header("receipt-id"), Some(receipt.to_string().into()));
                    tracker.confirmed.extend(retained);
                }
                (Some(_), Command::Message) => {
                    tracker.record_delivery(frame.body());
                    let names = [("id", "ack"), ("message-id", "message-id")];
                    let names = names.into_iter().chain([("subscription", "subscription")]);
                    let copy = |(name, from)| Some((name, frame.header(from)?.into()));
                    self.received.push(names.filter_map(copy).collect());
                    if let Some(reply_to) = frame.header("reply-to") {
                        self.reply_to = reply_to.into();
                    }
                }
                _ => panic!("{frame:?} is out of place"),
            }
        }
    }
}
