//! A frame-level AMQP test client. It writes any frame that it is given, on channel 0.

use std::io::{Read, Write};
use std::net::TcpStream;

use ferrymq_amqp::codec::frame::{self, Frame};
use ferrymq_amqp::codec::*;
use ferrymq_amqp::message::{Sections, write_value};

use crate::common::{Broker, TIMEOUT};

/// The handle of the client's usual sending link.
pub(crate) const SENDER: u32 = 0;
/// The handle of the client's usual receiving link.
pub(crate) const RECEIVER: u32 = 1;

/// Reads the next frame, and panics unless it is the given performative.
macro_rules! next {
    ($peer:expr, $kind:ident) => {
        match $peer.next().0 {
            ferrymq_amqp::codec::Performative::$kind(frame) => frame,
            other => panic!("got {other:?}, but expected {}", stringify!($kind)),
        }
    };
}
pub(crate) use next;

/// Encodes a message whose body is a string value.
pub(crate) fn text(body: &str) -> Vec<u8> {
    let mut message = Vec::new();
    write_value(&body, &mut message);
    message
}

/// A delivery from the broker.
#[derive(Debug)]
pub(crate) struct Received {
    pub(crate) id: u32,
    pub(crate) settled: bool,
    pub(crate) text: String,
    pub(crate) delivery_count: u32,
}

/// One client connection with at most one session.
pub(crate) struct Peer {
    stream: TcpStream,
    frame: Vec<u8>,
    pub(crate) next_delivery: u32,
    pub(crate) frames_sent: u32,
    pub(crate) frames_received: u32,
    pub(crate) window: u32,
}

impl Peer {
    /// Opens the socket and sends nothing.
    pub(crate) fn socket(broker: &Broker) -> Self {
        let stream = TcpStream::connect(broker.address).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.set_nodelay(true).unwrap();
        // The counters start close to `u32::MAX`, so every test with more than three sends covers
        // their wraparound.
        let first = u32::MAX - 2;
        Self {
            stream,
            frame: vec![],
            next_delivery: first,
            frames_sent: first,
            frames_received: 0,
            window: 1000,
        }
    }

    /// Connects and exchanges protocol headers.
    pub(crate) fn after_header(broker: &Broker, header: [u8; 8]) -> Self {
        let mut peer = Self::socket(broker);
        peer.write(&header);
        assert_eq!(peer.header(), header);
        peer
    }

    /// Connects with the given `open` frame and begins a session.
    pub(crate) fn with(broker: &Broker, open: Open) -> Self {
        let mut peer = Self::after_header(broker, frame::AMQP_HEADER);
        peer.write_performative(&open);
        next!(peer, Open);
        peer.begin();
        peer
    }

    pub(crate) fn new(broker: &Broker) -> Self {
        Self::with(broker, Open { container_id: "peer".into(), ..Open::default() })
    }

    /// Connects, attaches link [`SENDER`] to `queue`, and sends `bodies` over it.
    pub(crate) fn filled(broker: &Broker, queue: &str, bodies: &[&str]) -> Self {
        let mut peer = Self::new(broker);
        peer.producer(Attach::sender("out", queue));
        bodies.iter().for_each(|body| peer.send(body));
        peer
    }

    pub(crate) fn begin(&mut self) {
        let (next_outgoing_id, incoming_window) = (self.frames_sent, self.window);
        self.write_performative(&Begin { next_outgoing_id, incoming_window, ..Begin::default() });
        self.frames_received = next!(self, Begin).next_outgoing_id;
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) {
        self.stream.write_all(bytes).unwrap();
    }

    pub(crate) fn write_performative(&mut self, body: &impl Encode) {
        self.write_frame(frame::AMQP, body, &[]);
    }

    pub(crate) fn write_frame(&mut self, kind: u8, body: &impl Encode, payload: &[u8]) {
        let mut bytes = Vec::new();
        frame::write(kind, 0, body, payload.len(), &mut bytes);
        self.write(&[&bytes, payload].concat());
    }

    pub(crate) fn header(&mut self) -> [u8; 8] {
        let mut header = [0; 8];
        self.stream.read_exact(&mut header).unwrap();
        header
    }

    pub(crate) fn frame(&mut self) -> Frame<'_> {
        let header = self.header();
        self.frame = header.to_vec();
        self.frame.resize(u32::from_be_bytes(*header.first_chunk().unwrap()) as usize, 0);
        self.stream.read_exact(&mut self.frame[8..]).unwrap();
        Frame::parse(&self.frame, usize::MAX).unwrap().unwrap()
    }

    /// Returns the next frame that is not a heart-beat, with its payload.
    pub(crate) fn next(&mut self) -> (Performative<'_>, &[u8]) {
        while self.frame().body.is_empty() {}
        let next = Frame::parse(&self.frame, usize::MAX).unwrap().unwrap().decode().unwrap();
        self.frames_received += u32::from(matches!(next.0, Performative::Transfer(_)));
        next
    }

    pub(crate) fn expect_end_of_stream(&mut self) {
        assert_eq!(self.stream.read(&mut [0]).unwrap(), 0);
    }

    pub(crate) fn attach(&mut self, attach: Attach) -> Attach {
        self.write_performative(&attach);
        *next!(self, Attach)
    }

    /// Attaches a sender, and returns its credit.
    pub(crate) fn producer(&mut self, attach: Attach) -> u32 {
        self.attach(Attach { initial_delivery_count: Some(u32::MAX - 1), ..attach });
        let flow = next!(self, Flow);
        assert_eq!(flow.delivery_count, Some(u32::MAX - 1));
        flow.link_credit.unwrap()
    }

    /// Attaches link [`RECEIVER`] and gives it credit.
    pub(crate) fn consumer(&mut self, attach: Attach, credit: u32) {
        let answer = self.attach(Attach { handle: RECEIVER, ..attach });
        assert!(answer.source.is_some(), "{:?}", self.next());
        self.grant(0, credit, false);
    }

    /// Sends a flow with the session's state filled in.
    pub(crate) fn flow(&mut self, flow: Flow) {
        self.write_performative(&Flow {
            next_incoming_id: Some(self.frames_received),
            incoming_window: self.window,
            next_outgoing_id: self.frames_sent,
            ..flow
        });
    }

    pub(crate) fn grant(&mut self, count: u32, credit: u32, drain: bool) {
        let (delivery_count, link_credit) = (Some(count), Some(credit));
        self.flow(Flow {
            handle: Some(RECEIVER),
            delivery_count,
            link_credit,
            drain,
            ..Flow::default()
        });
    }

    /// Drains link [`RECEIVER`], which has had `count` deliveries, and asserts that no more arrive.
    pub(crate) fn expect_empty(&mut self, count: u32) {
        self.grant(count, 10, true);
        let flow = next!(self, Flow);
        assert_eq!(
            (flow.delivery_count, flow.link_credit),
            (Some(count.wrapping_add(10)), Some(0))
        );
    }

    /// Builds the first transfer frame of a new delivery.
    pub(crate) fn delivery(&mut self, handle: u32) -> Transfer<'static> {
        let delivery_id = Some(self.next_delivery);
        self.next_delivery = self.next_delivery.wrapping_add(1);
        Transfer { handle, delivery_id, delivery_tag: Some(&[]), ..Transfer::default() }
    }

    pub(crate) fn transfer(&mut self, transfer: &Transfer<'_>, payload: &[u8]) {
        self.frames_sent = self.frames_sent.wrapping_add(1);
        self.write_frame(frame::AMQP, transfer, payload);
    }

    /// Sends a message, in transaction `id` if there is one, and returns its settled state.
    pub(crate) fn round_trip(
        &mut self,
        handle: u32,
        id: Option<TxnId>,
        message: &[u8],
    ) -> DeliveryState {
        let state = id.map(|id| DeliveryState::Transactional(id, None));
        let transfer = Transfer { state, ..self.delivery(handle) };
        self.transfer(&transfer, message);
        let disposition = self.disposition();
        assert_eq!((Some(disposition.first), disposition.settled), (transfer.delivery_id, true));
        disposition.state.unwrap()
    }

    /// Returns the next disposition, and skips any flow frames before it.
    pub(crate) fn disposition(&mut self) -> Disposition {
        loop {
            match self.next().0 {
                Performative::Disposition(disposition) => return disposition,
                Performative::Flow(_) => {}
                other => panic!("expected a disposition, got {other:?}"),
            }
        }
    }

    pub(crate) fn send(&mut self, body: &str) {
        assert_eq!(self.round_trip(SENDER, None, &text(body)), Outcome::Accepted.into());
    }

    /// Receives a text message that fits in one frame.
    pub(crate) fn receive(&mut self) -> Received {
        let (transfer, payload) = match self.next() {
            (Performative::Transfer(transfer), payload) => (transfer, payload),
            (other, _) => panic!("expected a transfer, got {other:?}"),
        };
        let sections = Sections::parse(payload).unwrap();
        Received {
            id: transfer.delivery_id.unwrap(),
            settled: transfer.settled.unwrap(),
            text: sections.value().unwrap(),
            delivery_count: sections.header().unwrap().delivery_count,
        }
    }

    pub(crate) fn texts(&mut self, count: usize) -> Vec<String> {
        (0..count).map(|_| self.receive().text).collect()
    }

    pub(crate) fn dispose(
        &mut self,
        first: u32,
        last: u32,
        settled: bool,
        state: Option<DeliveryState>,
    ) {
        self.write_performative(&Disposition {
            role: Role::Receiver,
            first,
            last: Some(last),
            settled,
            state,
        });
    }

    pub(crate) fn detach(&mut self, handle: u32, closed: bool) -> Option<Error> {
        self.write_performative(&Detach { handle, closed, error: None });
        next!(self, Detach).error
    }
}

#[track_caller]
pub(crate) fn assert_error(error: Option<Error>, condition: &str, cause: &str) {
    let error = error.expect("the frame should carry an error");
    assert_eq!(&*error.condition, condition, "{error}");
    assert!(error.to_string().contains(cause), "{error} does not name {cause:?}");
}

#[track_caller]
pub(crate) fn assert_rejected(state: DeliveryState, condition: &str, cause: &str) {
    let (DeliveryState::Outcome(Outcome::Rejected(error))
    | DeliveryState::Transactional(_, Some(Outcome::Rejected(error)))) = state
    else {
        panic!("expected a rejection, got {state:?}")
    };
    assert_error(error.map(|error| *error), condition, cause);
}
