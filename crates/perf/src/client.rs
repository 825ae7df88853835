//! What a connection needs of a protocol.

use bytes::BytesMut;
use ferrymq_jms::Output;

use super::ledger::Arrival;
use super::options::KEY;
use super::payload::Stamp;
use super::{Error, Options};
use ferrymq_net::Url;

/// The property that holds a message's key, for selectors.
pub(super) const KEY_PROPERTY: &str = "shard";

/// A client of one protocol, which carries out a [`Plan`]. Owns no socket and reads no clock.
pub(super) trait Client: Send {
    /// Consumes every whole frame in `input`, and acknowledges the messages among them.
    fn handle_input(
        &mut self,
        input: &mut BytesMut,
        arrivals: &mut Vec<Arrival>,
        output: &mut Output,
    ) -> Result<(), Error>;

    /// How many more messages the broker lets us send.
    fn credit(&self) -> u64;

    /// Sends what is waiting and then `stamps`, as far as the credit goes. With transactions,
    /// `stamps` ends where one does.
    fn send(&mut self, stamps: &[Stamp], output: &mut Output);

    /// Shows that we are alive, if the broker wants that.
    fn heart_beat(&mut self, output: &mut Output);

    fn close(&mut self, output: &mut Output);

    fn status(&self) -> Status;
}

#[derive(Clone, Copy, Default)]
pub(super) struct Status {
    /// The broker has accepted the login and all of the plan.
    pub(super) ready: bool,
    /// The broker has answered our farewell.
    pub(super) closed: bool,
    /// How many of our messages the broker has confirmed.
    pub(super) confirmed: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Role {
    Producer(u16),
    Consumer(u16),
    /// Logs in, and stays to the end.
    Idler(u32),
    /// Logs in, and leaves at once.
    PeerInfo(u16),
}

/// What one connection sends and subscribes to.
pub(super) struct Plan<'a> {
    pub(super) role: Role,
    pub(super) url: &'a Url,
    pub(super) target: Option<Target<'a>>,
    pub(super) subscriptions: Vec<Subscription>,
}

#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    /// May hold [`KEY`].
    pub(super) address: &'a str,
    pub(super) reply_to: Option<&'a str>,
    pub(super) confirmed: bool,
}

pub(super) struct Subscription {
    /// Unique among all consumers.
    pub(super) number: u32,
    pub(super) address: String,
    pub(super) selector: Option<String>,
}

impl<'a> Plan<'a> {
    pub(super) fn new(options: &'a Options, role: Role) -> Self {
        let reply_to = options.reply_to.as_deref();
        let empty = |url| Self { role, url, target: None, subscriptions: Vec::new() };
        match role {
            Role::Producer(_) => {
                let confirmed = options.confirm.is_some();
                let replies = reply_to.map(|address| Subscription::new(options, 0, address));
                Self {
                    role,
                    url: options.producer(),
                    target: Some(Target { address: &options.to, reply_to, confirmed }),
                    subscriptions: replies.into_iter().collect(),
                }
            }
            Role::Consumer(index) => {
                let each = u32::from(options.subscriptions);
                let numbers = (0..each).map(|offset| u32::from(index) * each + offset);
                let source = options.source(index.into());
                let subscribe = |number| Subscription::new(options, number, source);
                Self {
                    role,
                    url: options.consumer(index.into()),
                    target: reply_to.map(|address| Target {
                        address,
                        reply_to: None,
                        confirmed: false,
                    }),
                    subscriptions: numbers.map(subscribe).collect(),
                }
            }
            Role::Idler(index) => empty(options.consumer(index)),
            Role::PeerInfo(_) => empty(options.producer()),
        }
    }
}

impl Subscription {
    fn new(options: &Options, number: u32, address: &str) -> Self {
        let key = format!("{number:0width$}", width = options.key_digits());
        let selector = options.selector.as_ref().map(|selector| selector.replace(KEY, &key));
        Self { number, address: address.replace(KEY, &key), selector }
    }
}
