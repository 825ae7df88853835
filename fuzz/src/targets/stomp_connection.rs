//! Fuzzes STOMP connections of every version and dialect with generated frame sequences. Besides
//! the invariants of [conversation], every receipt must arrive in order, and no frame may follow an
//! `ERROR`.

use std::collections::VecDeque;

use bytes::BytesMut;
use ferrymq_jms::Limits;
use ferrymq_stomp::frame::{Command, Decoder, Version, Writer};
use ferrymq_stomp::{Connection, Dialect};

use crate::conversation::{self, QUEUES, Speaker, Tally};
use crate::dice::Dice;
pub(super) use crate::dice::throws as seeds;
use crate::samples::limits;

pub(super) const WORDS: &str = "";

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
    conversation::check::<Client>(input);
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

fn add_headers(frame: &mut Writer<'_>, lines: &[&str], dice: &mut Dice<'_>, count: usize) {
    for _ in 0..count {
        let (name, value) = dice.pick(lines).split_once(':').expect("a sample header has a colon");
        frame.header(name, value);
    }
}

impl Client {
    fn connect(&self, dice: &mut Dice<'_>, wire: &mut Vec<u8>) {
        let mut frame = Writer::new(wire, self.version, Command::Connect);
        frame.header("accept-version", self.version.name());
        let lines = ["client-id:one", "client-id:two", "client-id:two", "heart-beat:100,100"];
        add_headers(&mut frame, &lines, dice, 1);
        if dice.one_in(64) {
            frame.header("login", "stranger");
        }
        frame.end();
    }

    fn address(&self, dice: &mut Dice<'_>) -> &str {
        match dice.roll(16) {
            0..4 => QUEUES[0],
            4..8 => dice.pick(&QUEUES),
            8..15 => dice.pick(&OTHER_ADDRESSES),
            _ => &self.reply_to,
        }
    }
}

impl Speaker for Client {
    fn arrive(dice: &mut Dice<'_>, wire: &mut Vec<u8>) -> (Self, Box<dyn ferrymq_jms::Connection>) {
        let dialects = [Dialect::Default, Dialect::ActiveMq, Dialect::Artemis, Dialect::RabbitMq];
        let (version, dialect) = (dice.pick(&Version::ALL), dice.pick(&dialects));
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
        if !dice.one_in(32) {
            client.connect(dice, wire);
        }
        (client, Box::new(Connection::new(limits(), dialect, 0)))
    }

    fn say(&mut self, dice: &mut Dice<'_>, tally: &mut Tally, wire: &mut Vec<u8>) {
        let command = match dice.roll(64) {
            0..20 => Command::Send,
            20..30 => Command::Subscribe,
            30..37 => Command::Ack,
            37..46 => Command::Nack,
            46..51 => Command::Unsubscribe,
            51..57 => Command::Begin,
            57..60 => Command::Commit,
            60..62 => Command::Abort,
            62 => dice.pick(&[Command::Disconnect, Command::Disconnect, Command::Message]),
            _ => return self.connect(dice, wire),
        };
        // A frame for a transaction that is not open ends the connection, so such frames are rare.
        let open = self.transactions.iter().nth_back(dice.roll(2)).or(self.transactions.last());
        let open = open.copied().or_else(|| dice.one_in(16).then_some(0));
        let (command, transaction) = match (command, open) {
            (Command::Begin, _) | (Command::Commit | Command::Abort, None) => {
                (Command::Begin, Some(*self.transactions.push_mut(dice.roll(8))))
            }
            (Command::Commit | Command::Abort, _) => {
                self.transactions.retain(|other| Some(*other) != open);
                (command, open)
            }
            _ => (command, open.filter(|_| dice.one_in(2))),
        };
        let frame = &mut Writer::new(wire, self.version, command);
        if let Some(transaction) = transaction {
            frame.number("transaction", transaction);
        }
        let (mut body, mut retained, count) = (String::new(), None, dice.roll(3));
        match command {
            Command::Send => {
                let (to, is_lossy) = (self.address(dice), dice.one_in(4));
                let number;
                (number, body) = tally.next_body(dice);
                add_headers(frame.header("destination", to), &LOSSLESS_HEADERS, dice, count);
                add_headers(frame, &LOSSY_HEADERS, dice, is_lossy.into());
                retained =
                    (QUEUES.contains(&to) && !is_lossy && transaction.is_none()).then_some(number);
            }
            Command::Subscribe | Command::Unsubscribe => {
                let ack = dice.pick(&["client", "client-individual", "auto"]);
                tally.may_consume |= ack == "auto";
                frame.header("destination", self.address(dice)).header("ack", ack);
                if !dice.one_in(16) {
                    frame.number("id", dice.roll(4));
                }
                add_headers(frame, &SUBSCRIBE_HEADERS, dice, count);
            }
            Command::Ack | Command::Nack => {
                tally.may_consume |= command == Command::Ack;
                let stale = vec![("id", "0.0".into())];
                for (name, value) in self.received.iter().nth_back(dice.roll(4)).unwrap_or(&stale) {
                    frame.header(name, value);
                }
                frame.display("requeue", count < 2);
            }
            _ => {}
        }
        if !dice.one_in(3) {
            self.receipts += 1;
            self.awaited.push_back((self.receipts, retained));
            frame.number("receipt", self.receipts);
        }
        frame.body(body.as_bytes());
    }

    fn hear(&mut self, wire: &mut BytesMut, tally: &mut Tally) {
        while let Some(frame) = self.decoder.decode(wire).expect("we write valid STOMP") {
            match (self.last_command.replace(frame.command()), frame.command()) {
                (Some(Command::Error), _) => panic!("{frame:?} follows an ERROR"),
                (None, Command::Connected) | (_, Command::Error) => {}
                (Some(_), Command::Receipt) => {
                    let (receipt, retained) =
                        self.awaited.pop_front().expect("the client asked for this receipt");
                    assert_eq!(frame.header("receipt-id"), Some(receipt.to_string().into()));
                    tally.confirmed.extend(retained);
                }
                (Some(_), Command::Message) => {
                    tally.see(frame.body());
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
