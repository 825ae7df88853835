//! Generates valid AMQP frames. They use only a few channels, handles and names, so that frames
//! often refer to the same link.

use std::collections::BTreeMap;

use ferrymq_amqp::codec::{
    AnyTarget, Attach, Begin, Close, Coordinator, Declare, DeliveryState, Detach, Discharge,
    Disposition, Encode, Encoded, End, Error, Fields, Flow, Open, Outcome, ReceiverSettleMode,
    Role, SenderSettleMode, Source, Target, Transfer, TxnId, descriptor, frame, sasl,
};
use ferrymq_amqp::message::{Header, Properties, write_application_properties, write_value};
use ferrymq_jms::Value;

use super::checker::FrameChecker;
use crate::choices::Choices;
use crate::scenario::{MessageTracker, QUEUES};

const OTHER_ADDRESSES: [&str; 6] =
    ["/topic/t", "t", "/topic/>", "t::q", "/queue/a,/topic/t", "/remote-temp-queue/gone"];
const CAPABILITIES: [&[&str]; 6] =
    [&[], &[], &["topic"], &["shared"], &["shared", "global"], &["temporary-topic"]];
const COUNTS: [u32; 8] = [100, 100, 1, 0, 2, 3, 1 << 31, u32::MAX];

/// Most frames use each handle for its usual purpose, so that some sequences reach deep states.
const SENDER: u32 = 0;
const RECEIVER: u32 = 1;
const COORDINATOR: u32 = 2;
const HANDLES: usize = 4;

#[derive(Default)]
pub(super) struct FrameGenerator {
    has_small_frames: bool,
    /// The most recently attached link for each channel and handle.
    links: BTreeMap<(u16, u32), Link>,
    /// For each delivery id, the number of the message that the broker must keep once it accepts
    /// that delivery.
    deliveries: Vec<Option<u32>>,
}

#[derive(Default)]
struct Link {
    /// Whether messages sent on this link go to one of [`QUEUES`].
    targets_queue: bool,
    /// The unsent rest of a message that spans several frames.
    rest: Option<Vec<u8>>,
}

fn write(channel: u16, body: &impl Encode, wire: &mut Vec<u8>) {
    frame::write(frame::AMQP, channel, body, 0, wire);
}

fn handle(usual: u32, choices: &mut Choices<'_>) -> u32 {
    if choices.one_in(4) { choices.below(HANDLES) as u32 } else { usual }
}

fn error(choices: &mut Choices<'_>) -> Option<Error> {
    choices.one_in(4).then(|| Error::new("amqp:internal-error", "it broke"))
}

fn transaction(choices: &mut Choices<'_>, checker: &FrameChecker) -> TxnId {
    checker.declared.iter().nth_back(choices.pick(&[0, 0, 0, 1, 2])).copied().unwrap_or_default()
}

fn address<'a>(choices: &mut Choices<'_>, checker: &'a FrameChecker) -> &'a str {
    match choices.below(16) {
        0..6 => QUEUES[0],
        6..9 => choices.pick(&QUEUES),
        9..15 => choices.pick(&OTHER_ADDRESSES),
        _ => checker.dynamic.as_deref().unwrap_or(QUEUES[0]),
    }
}

fn outcome(choices: &mut Choices<'_>, tracker: &mut MessageTracker) -> Option<Outcome> {
    let outcome = match choices.below(8) {
        0 | 1 => Outcome::Accepted,
        2 => Outcome::Released,
        3 => Outcome::Rejected(error(choices).map(Box::new)),
        4 | 5 => Outcome::Modified {
            delivery_failed: !choices.one_in(3),
            undeliverable_here: choices.one_in(3),
        },
        6 if choices.one_in(8) => Outcome::Declared(TxnId::default()),
        _ => return None,
    };
    tracker.may_consume |= outcome == Outcome::Accepted;
    Some(outcome)
}

fn begin(channel: u16, choices: &mut Choices<'_>, wire: &mut Vec<u8>) {
    let begin = Begin {
        remote_channel: choices.one_in(64).then_some(0),
        next_outgoing_id: choices.pick(&[0, u32::MAX]),
        incoming_window: choices.pick(&COUNTS),
        outgoing_window: 100,
        handle_max: if choices.one_in(16) { 0 } else { u32::MAX },
    };
    write(channel, &begin, wire);
}

fn log_in(choices: &mut Choices<'_>, wire: &mut Vec<u8>) {
    let (mechanism, hostname) = (choices.pick(&["ANONYMOUS", "PLAIN", "OTHER"]).into(), None);
    let initial_response = (!choices.one_in(2)).then_some(&b"\0a\0b"[..]);
    frame::write(frame::SASL, 0, &sasl::Init { mechanism, initial_response, hostname }, 0, wire);
    if initial_response.is_none() != choices.one_in(16) {
        frame::write(frame::SASL, 0, &sasl::Response { response: b"b" }, 0, wire);
    }
}

fn source(
    choices: &mut Choices<'_>,
    checker: &FrameChecker,
    tracker: &mut MessageTracker,
) -> Source {
    let filter = |code, value| {
        let filter = Value::Described(Box::new((Value::Ulong(code), value)));
        Fields(vec![("filter".into(), Encoded::new(&filter))])
    };
    Source {
        address: Some(address(choices, checker).into()),
        durable: choices.pick(&[0, 0, 2]),
        dynamic: choices.one_in(12),
        distribution_mode: choices.one_in(8).then(|| "copy".into()),
        filter: match choices.below(8) {
            6 => filter(descriptor::SELECTOR_FILTER, "n = 1".into()),
            7 => filter(descriptor::NO_LOCAL_FILTER, Value::List(Vec::new())),
            _ => Fields::default(),
        },
        default_outcome: if choices.one_in(4) { outcome(choices, tracker) } else { None },
        capabilities: choices.pick(&CAPABILITIES).iter().copied().collect(),
        ..Source::default()
    }
}

fn flow(channel: u16, choices: &mut Choices<'_>, checker: &FrameChecker) -> Flow {
    let next_transfer = checker.session(channel).map(|session| session.next_transfer);
    Flow {
        next_incoming_id: if choices.one_in(16) {
            Some(choices.pick(&COUNTS))
        } else {
            next_transfer
        },
        incoming_window: choices.pick(&COUNTS),
        outgoing_window: 100,
        handle: (!choices.one_in(8)).then(|| handle(RECEIVER, choices)),
        delivery_count: choices.one_in(4).then(|| choices.pick(&COUNTS)),
        link_credit: (!choices.one_in(16)).then(|| choices.pick(&COUNTS)),
        drain: choices.one_in(4),
        echo: choices.one_in(8),
        ..Flow::default()
    }
}

fn disposition(
    channel: u16,
    choices: &mut Choices<'_>,
    checker: &FrameChecker,
    tracker: &mut MessageTracker,
) -> Disposition {
    let next = checker.session(channel).map_or(0, |session| session.next_delivery);
    let first = next.wrapping_sub(choices.pick(&[1, 1, 2, 3, 0, next]));
    let state = match (choices.below(8), outcome(choices, tracker)) {
        (5 | 6, outcome) => {
            Some(DeliveryState::Transactional(transaction(choices, checker), outcome))
        }
        (7, None) => Some(DeliveryState::Received(0, 0)),
        (_, outcome) => outcome.map(DeliveryState::from),
    };
    Disposition {
        role: if choices.one_in(16) { Role::Sender } else { Role::Receiver },
        first,
        last: choices.one_in(2).then(|| first.wrapping_add(choices.pick(&COUNTS))),
        settled: !choices.one_in(3),
        state,
    }
}

/// Encodes a message into `out`. Returns its number, or `None` if a queue may legitimately drop it.
fn message(
    choices: &mut Choices<'_>,
    tracker: &mut MessageTracker,
    out: &mut Vec<u8>,
) -> Option<u32> {
    let (number, body) = tracker.next_body(choices);
    let (ttl, priority) = (choices.one_in(8).then_some(100), choices.pick(&[4, 9]));
    Header { durable: !choices.one_in(3), priority, ttl, ..Header::default() }.encode(out);
    let (to, group_id) =
        ((!choices.one_in(8)).then_some(QUEUES[0]), choices.one_in(4).then_some("g"));
    Properties { to, group_id, ..Properties::default() }.encode(out);
    let name = choices.pick(&["m", "n", "n", "x-delay", "_AMQ_DUPL_ID", "_AMQ_LVQ_NAME"]);
    write_application_properties([(name, Value::Int(1))], out);
    write_value(&body, out);
    (ttl.is_none() && !name.starts_with('_')).then_some(number)
}

impl FrameGenerator {
    pub(super) fn max_frame_size(&self) -> usize {
        if self.has_small_frames { frame::MIN_MAX_SIZE as usize } else { 1 << 20 }
    }

    pub(super) fn retained_message(&self, delivery_id: u32) -> Option<u32> {
        *self.deliveries.get(delivery_id as usize).expect("an accepted delivery id has been sent")
    }

    /// Writes the protocol header, `open` and `begin`, sometimes after SASL. Occasionally it stops
    /// early.
    pub(super) fn write_handshake(&mut self, choices: &mut Choices<'_>, wire: &mut Vec<u8>) {
        self.has_small_frames = choices.one_in(2);
        if choices.one_in(4) {
            wire.extend(frame::SASL_HEADER);
            log_in(choices, wire);
        }
        let steps = if choices.one_in(16) { choices.below(3) } else { 3 };
        for step in 0..steps {
            match step {
                0 => wire.extend(frame::AMQP_HEADER),
                1 => self.open(choices, wire),
                _ => begin(0, choices, wire),
            }
        }
    }

    pub(super) fn write_frame(
        &mut self,
        choices: &mut Choices<'_>,
        checker: &FrameChecker,
        tracker: &mut MessageTracker,
        wire: &mut Vec<u8>,
    ) {
        let channel = if choices.one_in(16) { if choices.one_in(16) { 2 } else { 1 } } else { 0 };
        if channel > 0 && checker.session(channel).is_none() && !choices.one_in(4) {
            return begin(channel, choices, wire);
        }
        let mut kind = choices.below(64);
        // A frame for an unattached link ends the session, so it is usually replaced by an attach.
        let usual = match kind {
            0..16 => SENDER,
            16..24 => COORDINATOR,
            _ => RECEIVER,
        };
        if kind < 46 && !self.links.contains_key(&(channel, usual)) && !choices.one_in(16) {
            kind = 46;
        }
        match kind {
            0..24 => self.transfer(channel, usual, choices, checker, tracker, wire),
            24..34 => write(channel, &flow(channel, choices, checker), wire),
            34..46 => write(channel, &disposition(channel, choices, checker, tracker), wire),
            46 => self.attach(channel, usual, choices, checker, tracker, wire),
            47..51 => {
                self.attach(channel, choices.below(3) as u32, choices, checker, tracker, wire)
            }
            51..57 => {
                let (handle, closed) = (choices.below(HANDLES) as u32, choices.one_in(2));
                self.links.remove(&(channel, handle));
                write(channel, &Detach { handle, closed, error: error(choices) }, wire);
            }
            57..60 => begin(choices.pick(&[1, channel]), choices, wire),
            60 | 61 => {
                self.links.retain(|(on, _), _| *on != channel);
                write(channel, &End { error: error(choices) }, wire);
            }
            62 => write(channel, &Close { error: error(choices) }, wire),
            _ => match choices.below(4) {
                0 => wire.extend(frame::EMPTY),
                1 => self.open(choices, wire),
                2 => log_in(choices, wire),
                _ => wire.extend(frame::AMQP_HEADER),
            },
        }
    }

    fn open(&self, choices: &mut Choices<'_>, wire: &mut Vec<u8>) {
        let sole = choices.one_in(4).then_some("sole-connection-for-container");
        let product = choices.one_in(4).then(|| ("product".into(), Encoded::new(&"QpidJMS")));
        let open = Open {
            container_id: choices.pick(&["one", "two"]).into(),
            max_frame_size: self.max_frame_size() as u32,
            channel_max: if choices.one_in(16) { 0 } else { u16::MAX },
            idle_time_out: choices.one_in(4).then_some(1000),
            desired_capabilities: sole.into_iter().collect(),
            properties: Fields(product.into_iter().collect()),
            ..Open::default()
        };
        write(0, &open, wire);
    }

    fn attach(
        &mut self,
        channel: u16,
        purpose: u32,
        choices: &mut Choices<'_>,
        checker: &FrameChecker,
        tracker: &mut MessageTracker,
        wire: &mut Vec<u8>,
    ) {
        let modes =
            [SenderSettleMode::Mixed, SenderSettleMode::Unsettled, SenderSettleMode::Settled];
        let handle = handle(purpose, choices);
        let mut attach = Attach {
            name: if choices.one_in(4) { "d|1".into() } else { format!("{channel}-{handle}") },
            handle,
            snd_settle_mode: choices.pick(&modes),
            rcv_settle_mode: choices.pick(&[ReceiverSettleMode::First, ReceiverSettleMode::Second]),
            initial_delivery_count: Some(choices.pick(&[0, u32::MAX])),
            max_message_size: choices.one_in(16).then_some(600),
            ..Attach::default()
        };
        let mut targets_queue = false;
        if purpose == RECEIVER {
            attach.role = Role::Receiver;
            tracker.may_consume |= attach.snd_settle_mode == SenderSettleMode::Settled;
            attach.source = (!choices.one_in(12)).then(|| source(choices, checker, tracker));
            attach.desired_capabilities = choices.pick(&CAPABILITIES).iter().copied().collect();
        } else if purpose == SENDER {
            let (to, dynamic) =
                ((!choices.one_in(4)).then(|| address(choices, checker)), choices.one_in(12));
            targets_queue = !dynamic && to.is_none_or(|to| QUEUES.contains(&to));
            let target = Target { address: to.map(String::from), dynamic, ..Target::default() };
            attach.target = Some(AnyTarget::Node(target));
        } else {
            attach.target = Some(AnyTarget::Coordinator(Coordinator::default()));
        }
        self.links.insert((channel, handle), Link { targets_queue, rest: None });
        write(channel, &attach, wire);
    }

    fn transfer(
        &mut self,
        channel: u16,
        purpose: u32,
        choices: &mut Choices<'_>,
        checker: &FrameChecker,
        tracker: &mut MessageTracker,
        wire: &mut Vec<u8>,
    ) {
        let (handle, mut unattached) = (handle(purpose, choices), Link::default());
        let link = self.links.get_mut(&(channel, handle)).unwrap_or(&mut unattached);
        let mut transfer = Transfer { handle, aborted: choices.one_in(32), ..Transfer::default() };
        let mut payload = link.rest.take().unwrap_or_else(|| {
            let (mut payload, mut number) = (Vec::new(), None);
            if purpose == SENDER {
                number = message(choices, tracker, &mut payload);
            } else if choices.one_in(2) {
                let (txn_id, fail) = (transaction(choices, checker), Some(choices.one_in(3)));
                write_value(&Discharge { txn_id, fail }, &mut payload);
            } else {
                write_value(&Declare::default(), &mut payload);
            }
            let enlisted = choices.one_in(4).then(|| transaction(choices, checker));
            transfer.state = enlisted.map(|id| DeliveryState::Transactional(id, None));
            transfer.delivery_id = Some(self.deliveries.len() as u32);
            transfer.delivery_tag = Some(b"tag");
            transfer.message_format = Some(choices.one_in(32).into());
            transfer.settled = Some(choices.one_in(8));
            self.deliveries.push(number.filter(|_| link.targets_queue && enlisted.is_none()));
            payload
        });
        transfer.more = choices.one_in(6);
        let rest = transfer.more.then(|| payload.split_off(payload.len() / 2));
        link.rest = rest.filter(|_| !transfer.aborted);
        frame::write(frame::AMQP, channel, &transfer, payload.len(), wire);
        wire.extend(payload);
    }
}
