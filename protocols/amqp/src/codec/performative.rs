//! The performatives, which are the bodies of AMQP frames (section 2.7).

use super::field::codec;
use super::{
    AnyTarget, Composite, Decode, DecodeError, DeliveryState, Encode, Encoded, Error, Fields, Item,
    Source, Symbols, composite, descriptor,
};

/// Which end of a link an endpoint is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Role {
    /// The endpoint sends messages.
    #[default]
    Sender,
    /// The endpoint receives messages.
    Receiver,
}

impl Role {
    /// Returns the role of the other end.
    pub fn opposite(self) -> Self {
        if self == Self::Sender { Self::Receiver } else { Self::Sender }
    }
}

/// Whether a sender settles its deliveries as it sends them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SenderSettleMode {
    /// The sender sends every delivery unsettled.
    Unsettled,
    /// The sender sends every delivery pre-settled.
    Settled,
    /// The sender chooses for each delivery.
    Mixed,
}

/// When a receiver settles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReceiverSettleMode {
    /// The receiver settles as it sends the outcome.
    First,
    /// The receiver settles after the sender has seen the outcome and settled.
    Second,
}

codec! {
    Role: |item| Ok(if bool::decode(item)? { Role::Receiver } else { Role::Sender }),
        |role, out| (*role == Role::Receiver).encode(out);

    SenderSettleMode: |item| {
        let modes = [Self::Unsettled, Self::Settled, Self::Mixed];
        modes.get(usize::from(u8::decode(item)?)).copied().ok_or(DecodeError::Mismatch)
    }, |mode, out| (*mode as u8).encode(out);

    ReceiverSettleMode: |item| {
        let modes = [Self::First, Self::Second];
        modes.get(usize::from(u8::decode(item)?)).copied().ok_or(DecodeError::Mismatch)
    }, |mode, out| (*mode as u8).encode(out);
}

composite! {
    /// Opens a connection.
    Open = descriptor::OPEN, "open" {
        container_id: String,
        hostname: Option<String>,
        max_frame_size: u32 = u32::MAX,
        channel_max: u16 = u16::MAX,
        idle_time_out: Option<u32>,
        outgoing_locales: Symbols = Symbols::default(),
        incoming_locales: Symbols = Symbols::default(),
        offered_capabilities: Symbols = Symbols::default(),
        desired_capabilities: Symbols = Symbols::default(),
        properties: Fields = Fields::default(),
    }

    /// Begins a session.
    Begin = descriptor::BEGIN, "begin" {
        remote_channel: Option<u16>,
        next_outgoing_id: u32,
        incoming_window: u32,
        outgoing_window: u32,
        handle_max: u32 = u32::MAX,
    }

    /// Attaches a link.
    Attach = descriptor::ATTACH, "attach" {
        name: String,
        handle: u32,
        role: Role,
        snd_settle_mode: SenderSettleMode = SenderSettleMode::Mixed,
        rcv_settle_mode: ReceiverSettleMode = ReceiverSettleMode::First,
        source: Option<Source>,
        target: Option<AnyTarget>,
        unsettled: Option<Encoded>,
        incomplete_unsettled: bool = false,
        initial_delivery_count: Option<u32>,
        max_message_size: Option<u64>,
        offered_capabilities: Symbols = Symbols::default(),
        desired_capabilities: Symbols = Symbols::default(),
        properties: Fields = Fields::default(),
    }

    /// Updates a session's windows, and perhaps a link's credit.
    Flow = descriptor::FLOW, "flow" {
        next_incoming_id: Option<u32>,
        incoming_window: u32,
        next_outgoing_id: u32,
        outgoing_window: u32,
        handle: Option<u32>,
        delivery_count: Option<u32>,
        link_credit: Option<u32>,
        available: Option<u32>,
        drain: bool = false,
        echo: bool = false,
        properties: Fields = Fields::default(),
    }

    /// Carries a message, or a part of one.
    Transfer<'a> = descriptor::TRANSFER, "transfer" {
        handle: u32,
        delivery_id: Option<u32>,
        delivery_tag: Option<&'a [u8]>,
        message_format: Option<u32>,
        settled: Option<bool>,
        more: bool = false,
        rcv_settle_mode: Option<ReceiverSettleMode>,
        state: Option<DeliveryState>,
        resume: bool = false,
        aborted: bool = false,
    }

    /// Gives the state of a range of deliveries.
    Disposition = descriptor::DISPOSITION, "disposition" {
        role: Role,
        first: u32,
        last: Option<u32>,
        settled: bool = false,
        state: Option<DeliveryState>,
    }

    /// Detaches a link.
    Detach = descriptor::DETACH, "detach" {
        handle: u32,
        closed: bool = false,
        error: Option<Error>,
    }

    /// Ends a session.
    End = descriptor::END, "end" {
        error: Option<Error>,
    }

    /// Closes a connection.
    Close = descriptor::CLOSE, "close" {
        error: Option<Error>,
    }
}

/// The body of any AMQP frame. The large and rare performatives are boxed.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "each holds the type of its name")]
pub enum Performative<'a> {
    Open(Box<Open>),
    Begin(Begin),
    Attach(Box<Attach>),
    Flow(Flow),
    Transfer(Transfer<'a>),
    Disposition(Disposition),
    Detach(Detach),
    End(End),
    Close(Close),
}

codec! {
    Performative<'a>: |item| {
        let (descriptor, list) = item.described()?;
        Ok(match descriptor {
            descriptor::TRANSFER => Self::Transfer(Transfer::from_list(list)?),
            descriptor::DISPOSITION => Self::Disposition(Disposition::from_list(list)?),
            descriptor::FLOW => Self::Flow(Flow::from_list(list)?),
            descriptor::OPEN => Self::Open(Open::from_list(list)?.into()),
            descriptor::BEGIN => Self::Begin(Begin::from_list(list)?),
            descriptor::ATTACH => Self::Attach(Attach::from_list(list)?.into()),
            descriptor::DETACH => Self::Detach(Detach::from_list(list)?),
            descriptor::END => Self::End(End::from_list(list)?),
            descriptor::CLOSE => Self::Close(Close::from_list(list)?),
            _ => return Err(DecodeError::UnknownDescriptor),
        })
    }, |performative, out| match performative {
        Self::Open(open) => open.encode(out),
        Self::Begin(begin) => begin.encode(out),
        Self::Attach(attach) => attach.encode(out),
        Self::Flow(flow) => flow.encode(out),
        Self::Transfer(transfer) => transfer.encode(out),
        Self::Disposition(disposition) => disposition.encode(out),
        Self::Detach(detach) => detach.encode(out),
        Self::End(end) => end.encode(out),
        Self::Close(close) => close.encode(out),
    };
}

impl Attach {
    /// Returns an attach for a link that sends to `address`.
    pub fn sender(name: &str, address: &str) -> Self {
        let target = super::Target { address: Some(address.into()), ..Default::default() };
        Self::between(name, Role::Sender, Source::default(), target)
    }

    /// Returns an attach for a link that receives from `address`.
    pub fn receiver(name: &str, address: &str) -> Self {
        let source = Source { address: Some(address.into()), ..Source::default() };
        Self::between(name, Role::Receiver, source, super::Target::default())
    }

    fn between(name: &str, role: Role, source: Source, target: super::Target) -> Self {
        let (source, target) = (Some(source), Some(AnyTarget::Node(target)));
        Self { name: name.into(), role, source, target, ..Self::default() }
    }
}
