//! The interface that each protocol's client implements, and the plan that a client carries out.

use bytes::BytesMut;
use ferrymq_jms::Output;
use ferrymq_net::Url;

use super::options::KEY;
use super::payload::Stamp;
use super::verifier::ReceivedMessage;
use super::{Error, Options};

/// The name of the property that carries a message's key for selectors.
pub(super) const KEY_PROPERTY: &str = "shard";

/// A client of one protocol, which carries out a [`Plan`]. It does no I/O and reads no clock.
pub(super) trait Client: Send {
    /// Consumes every complete frame in `input`. Each message is acknowledged and added to
    /// `messages`.
    fn handle_input(
        &mut self,
        input: &mut BytesMut,
        messages: &mut Vec<ReceivedMessage>,
        output: &mut Output,
    ) -> Result<(), Error>;

    /// Returns how many more messages the broker allows this client to send.
    fn credit(&self) -> u64;

    /// Sends any waiting messages and then those in `stamps`, as far as the credit allows. If the
    /// run uses transactions, `stamps` must end at the end of a transaction.
    fn send(&mut self, stamps: &[Stamp], output: &mut Output);

    /// Writes a heart-beat, if the broker expects one.
    fn heart_beat(&mut self, output: &mut Output);

    /// Begins an orderly close.
    fn close(&mut self, output: &mut Output);

    fn status(&self) -> Status;
}

#[derive(Clone, Copy, Default)]
pub(super) struct Status {
    /// Whether the broker has accepted the login and every link or subscription in the plan.
    pub(super) ready: bool,
    /// Whether the broker has confirmed the close.
    pub(super) closed: bool,
    /// The number of sent messages that the broker has confirmed.
    pub(super) confirmed: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Role {
    Producer(u16),
    Consumer(u16),
    /// A connection that logs in and stays idle until the run ends (`--idle`).
    Idle(u32),
    /// A client that repeatedly connects, logs in and disconnects (`--reconnect`).
    Reconnect(u16),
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
    /// The address to send to, which may contain [`KEY`].
    pub(super) address: &'a str,
    pub(super) reply_to: Option<&'a str>,
    pub(super) confirmed: bool,
}

pub(super) struct Subscription {
    /// The subscription's number, which is unique across all consumers.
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
            Role::Idle(index) => empty(options.consumer(index)),
            Role::Reconnect(_) => empty(options.producer()),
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
