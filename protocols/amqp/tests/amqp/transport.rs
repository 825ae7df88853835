//! Tests two transports that are connected in memory.

use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use ferrymq_amqp::codec::{Attach, DeliveryState, Error, Outcome, condition};
use ferrymq_amqp::transport::*;
use ferrymq_jms::{Heartbeats, Output};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::seeded;

pub(crate) struct End {
    pub(crate) transport: Transport,
    pub(crate) input: BytesMut,
    pub(crate) output: Output,
}

impl End {
    pub(crate) fn dial(config: Config, login: Login) -> Self {
        let mut output = Output::default();
        let transport = Transport::dial(config, login, &mut output);
        Self { transport, input: BytesMut::new(), output }
    }

    pub(crate) fn take_output(&mut self) -> Bytes {
        self.transport.flush(&mut self.output);
        self.output.copy_to_bytes(self.output.remaining())
    }

    /// Reads `bytes` in pieces of `step` bytes, and returns the events.
    pub(crate) fn read(&mut self, bytes: &[u8], step: usize) -> Vec<Event> {
        let mut events = Vec::new();
        for piece in bytes.chunks(step) {
            self.input.extend_from_slice(piece);
            while let Some(event) =
                self.transport.poll_event(&mut self.input, &mut self.output).unwrap()
            {
                match event {
                    Event::Login(_) => self.transport.admit(&[], &mut self.output),
                    Event::Opened(_) => self.transport.open(&mut self.output),
                    _ => {}
                }
                events.push(event);
            }
        }
        events
    }
}

/// A dialling sender and an accepting receiver.
struct Pair {
    sender: End,
    receiver: End,
    step: usize,
    session: SessionId,
}

impl Pair {
    fn new(config: Config, login: Login, step: usize) -> Self {
        let mut sender = End::dial(Config::new("sender"), login);
        let transport = Transport::accept(config, &["PLAIN", "ANONYMOUS"]);
        let mut receiver = End { transport, input: BytesMut::new(), output: Output::default() };
        for _ in 0..3 {
            receiver.read(&sender.take_output(), step);
            sender.read(&receiver.take_output(), step);
        }
        let session = sender.transport.begin(&mut sender.output).unwrap();
        Self { sender, receiver, step, session }
    }

    fn flush_sender(&mut self) -> Vec<Event> {
        self.receiver.read(&self.sender.take_output(), self.step)
    }

    fn flush_receiver(&mut self) -> Vec<Event> {
        self.sender.read(&self.receiver.take_output(), self.step)
    }

    /// Attaches a link, and returns its ids at the sender and at the receiver.
    fn link(&mut self, credit: u32) -> (LinkId, LinkId) {
        let End { transport, output, .. } = &mut self.sender;
        let ours = transport.attach(self.session, Attach::sender("link", "q"), output).unwrap();
        let Some(Event::Attaching(theirs, attach)) = self.flush_sender().pop() else {
            panic!("expected an attach")
        };
        let End { transport, output, .. } = &mut self.receiver;
        transport.answer_attach(theirs, *attach, output);
        transport.grant(theirs, credit, false, output);
        let events = self.flush_receiver();
        assert!(matches!(events[..], [Event::Attached(..), Event::Flow(id)] if id == ours));
        (ours, theirs)
    }

    fn send(&mut self, link: LinkId, tag: u64, bytes: &[u8]) {
        let owner = Bytes::copy_from_slice(bytes);
        let (head, tail) = owner.split_at(bytes.len() / 3);
        let End { transport, output, .. } = &mut self.sender;
        let payload = Payload { head, tail, owner: &owner };
        assert!(transport.send(link, SendOptions::unsettled(tag), payload, output));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..seeded() })]

    #[test]
    fn messages_arrive_whole_however_frames_and_reads_are_split(
        sizes in vec(0..9000usize, 1..8),
        max_frame_size in 512..6000u32,
        step in prop_oneof![1..9usize, 9..20_000usize],
        login in prop::sample::select(vec![
            Login::None,
            Login::Anonymous,
            Login::Plain { user: "user".into(), password: "secret".into() },
        ]),
    ) {
        let mut config = Config::new("receiver");
        config.open.max_frame_size = max_frame_size;
        let mut pair = Pair::new(config, login, step);
        let (link, _) = pair.link(sizes.len() as u32);
        let sent: Vec<Vec<u8>> = sizes.iter().map(|n| (0..*n).map(|n| n as u8).collect()).collect();
        (0..).zip(&sent).for_each(|(tag, bytes)| pair.send(link, tag, bytes));
        prop_assert!(!pair.sender.transport.can_send(link));

        let mut received = Vec::new();
        for event in pair.flush_sender() {
            let Event::Message(incoming) = event else { panic!("{event:?}") };
            let End { transport, output, .. } = &mut pair.receiver;
            transport.settle(incoming.delivery, Outcome::Accepted.into(), output);
            received.push(incoming.payload);
        }
        prop_assert_eq!(received, sent);
        // The batch is answered by one frame.
        let answer = pair.flush_receiver();
        let [Event::Disposition { sent, state, settled: true }] = &answer[..] else {
            panic!("expected one disposition")
        };
        prop_assert_eq!(&sent.tags, &(0..sizes.len() as u64));
        prop_assert_eq!(state, &Some(DeliveryState::Outcome(Outcome::Accepted)));
    }
}

#[test]
fn a_payload_in_one_frame_is_not_copied() {
    let mut pair = Pair::new(Config::new("receiver"), Login::None, usize::MAX);
    let (link, _) = pair.link(1);
    pair.send(link, 0, &[7; 5000]);
    let mut input = BytesMut::from(pair.sender.take_output());
    let end = input.as_ptr_range().end;
    let event = pair.receiver.transport.poll_event(&mut input, &mut pair.receiver.output);
    let Ok(Some(Event::Message(incoming))) = event else { panic!("expected a message") };
    assert_eq!(incoming.payload.as_ptr_range().end, end);
}

#[test]
fn drains_return_credit_and_wrap_the_delivery_count() {
    let mut pair = Pair::new(Config::new("receiver"), Login::None, usize::MAX);
    let (ours, theirs) = pair.link(0);
    for tag in 0..5 {
        pair.receiver.transport.grant(theirs, 1 << 30, true, &mut pair.receiver.output);
        pair.flush_receiver();
        assert_eq!(pair.sender.transport.credit(ours), 1 << 30);
        pair.send(ours, tag, b"last");
        pair.sender.transport.finish_drain(ours, &mut pair.sender.output);
        assert!(matches!(pair.flush_sender()[..], [Event::Message(_), Event::Flow(_)]));
        let receiver = &pair.receiver.transport;
        assert_eq!((receiver.credit(theirs), receiver.is_draining(theirs)), (0, false));
    }
}

#[test]
fn a_message_past_the_limit_breaks_only_its_link() {
    let mut config = Config::new("receiver");
    (config.message_size, config.open.max_frame_size) = (2000, 512);
    let mut pair = Pair::new(config, Login::None, usize::MAX);
    let ((big, their_big), (small, _)) = (pair.link(2), pair.link(1));
    pair.send(big, 0, &[0; 2001]);
    pair.send(big, 1, b"dropped");
    pair.send(small, 0, &[0; 2000]);
    let [Event::LinkError(link, error), Event::Message(incoming)] = &pair.flush_sender()[..] else {
        panic!("expected a link error and then a message")
    };
    assert_eq!((*link, &*error.condition), (their_big, condition::MESSAGE_SIZE_EXCEEDED));
    assert_eq!(incoming.payload.len(), 2000);
}

#[test]
fn a_detached_link_is_not_confused_with_the_next_on_its_handle() {
    let mut pair = Pair::new(Config::new("receiver"), Login::None, usize::MAX);
    let (old, theirs) = pair.link(1);
    pair.sender.transport.detach(old, true, None, &mut pair.sender.output);
    assert!(matches!(pair.flush_sender()[..], [Event::Detached { closed: true, error: None, .. }]));
    pair.receiver.transport.detach(theirs, true, None, &mut pair.receiver.output);
    assert!(pair.flush_receiver().is_empty());
    let (new, _) = pair.link(1);
    assert_eq!([old, new].map(|link| pair.sender.transport.can_send(link)), [false, true]);
}

#[test]
fn a_long_error_is_cut_to_the_peers_frame_size() {
    let mut config = Config::new("receiver");
    config.open.max_frame_size = 512;
    let mut pair = Pair::new(config, Login::None, usize::MAX);
    let error = Error::new(condition::NOT_FOUND, "é".repeat(1000));
    pair.sender.transport.close(Some(error), &mut pair.sender.output);
    let [Event::Closed(Some(error))] = &pair.flush_sender()[..] else {
        panic!("expected a close with an error")
    };
    assert!(error.description.as_ref().unwrap().starts_with("ééé"));
}

#[test]
fn only_a_peer_that_asks_for_heart_beats_must_send_them() {
    let seconds = |n| Some(Duration::from_secs(n));
    let mut config = Config::new("receiver");
    config.open.idle_time_out = Some(4000);
    let pair = Pair::new(config.clone(), Login::None, usize::MAX);
    assert_eq!(
        pair.sender.transport.heartbeats(),
        Heartbeats { send_within: seconds(2), expect_within: seconds(60) }
    );
    config.open.idle_time_out = None;
    let pair = Pair::new(config, Login::None, usize::MAX);
    assert_eq!(pair.sender.transport.heartbeats(), Heartbeats::default());
}

#[test]
fn links_are_capped() {
    let Pair { mut sender, session, .. } = Pair::new(Config::new("r"), Login::None, usize::MAX);
    let mut attach = |n: usize| {
        sender.transport.attach(session, Attach::sender(&n.to_string(), "q"), &mut sender.output)
    };
    assert!((0..65_536).all(|n| attach(n).is_ok()));
    assert!(attach(65_536).unwrap_err().to_string().contains("at most 65536 links"));
}
