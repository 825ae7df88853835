//! The load generator's OpenWire client.

mod receiver;
mod sender;

use bytes::BytesMut;
use ferrymq_jms::{Address, HeapSpool, Kind, Limits, Output};
use ferrymq_openwire::codec::command::{
    ConnectionError, ConnectionInfo, ExceptionResponse, KeepAliveInfo, RemoveInfo, SessionInfo,
};
use ferrymq_openwire::codec::{
    Command, CommandHeader, ConnectionId, DecodeError, Decoder, Dispatch, Exception, Frame,
    ObjectId, SessionId, Structure, Text, Version, WireDestination, WireFormatInfo, decode,
    type_code,
};
use uuid::Uuid;

use self::receiver::Receiver;
use self::sender::Sender;
use super::Error;
use super::client::{Client, Plan, Status};
use super::payload::Stamp;
use super::shared::Shared;
use super::verifier::ReceivedMessage;

const VERSION: Version = Version::MAX;

/// The number of the one session on each connection.
const SESSION: i64 = 1;

/// The command ids that say what a response answers. A send has a positive id.
const SET_UP: i32 = 0;
const CLOSE: i32 = -1;

pub(super) struct OpenWireClient<'a> {
    plan: Plan<'a>,
    connection_id: String,
    decoder: Decoder,
    sender: Option<Sender<'a>>,
    receiver: Receiver<'a>,
    /// How many of the commands that set the connection up have no response yet.
    setting_up: usize,
    status: Status,
}

impl<'a> OpenWireClient<'a> {
    pub(super) fn new(shared: &'a Shared, mut plan: Plan<'a>, output: &mut Output) -> Self {
        let offer = WireFormatInfo {
            version: VERSION.number(),
            max_inactivity_ms: 60_000,
            provider_name: Some("ferrymq perf".into()),
            provider_version: Some(env!("CARGO_PKG_VERSION").into()),
        };
        offer.write_frame(output.frames());
        let connection_id = format!("ID:{}", Uuid::new_v4());
        let largest = shared.options.size as usize + Limits::default().header_size;
        Self {
            decoder: Decoder::new(largest, largest),
            sender: Sender::new(shared, &plan, &connection_id),
            receiver: Receiver::new(shared, std::mem::take(&mut plan.subscriptions)),
            plan,
            connection_id,
            setting_up: 0,
            status: Status::default(),
        }
    }

    /// Logs in, and creates the session, the producer and the consumers.
    fn set_up(&mut self, offer: &[u8], output: &mut Output) -> Result<(), Error> {
        let offer = WireFormatInfo::parse(offer, &Limits::default()).map_err(Error::protocol)?;
        if !Version::negotiate(offer.version).is_some_and(Version::has_v10_fields) {
            return Err(Error::protocol("it does not speak OpenWire version 10 or later"));
        }
        let (connection, login) =
            (Text(self.connection_id.as_bytes()), self.plan.url.login.as_ref());
        let info = ConnectionInfo {
            connection_id: ConnectionId { value: connection },
            client_id: Some(self.connection_id.as_str().into()),
            user_name: login.map(|login| login.user.as_str().into()),
            password: login.map(|login| login.password.as_str().into()),
            ..ConnectionInfo::default()
        };
        request(SET_UP, &info, output);
        write(&SessionInfo { session_id: SessionId { connection, value: SESSION } }, output);
        self.sender.iter().for_each(|sender| sender.open(output));
        self.setting_up =
            1 + usize::from(self.sender.is_some()) + self.receiver.subscribe(connection, output)?;
        Ok(())
    }

    #[inline]
    fn handle_frame(
        &mut self,
        frame: &[u8],
        messages: &mut Vec<ReceivedMessage>,
        output: &mut Output,
    ) -> Result<(), Error> {
        let malformed = |error| Error::protocol(DecodeError::from(error));
        if frame[0] == type_code::WIRE_FORMAT_INFO {
            return self.set_up(frame, output);
        }
        let (fields, (code, _)): (_, (u8, CommandHeader)) = decode(frame).map_err(malformed)?;
        match code {
            type_code::MESSAGE_DISPATCH => {
                let (_, dispatch) = Dispatch::parse(fields, VERSION).map_err(malformed)?;
                messages.extend(self.receiver.accept(&dispatch, output)?);
            }
            type_code::RESPONSE => match decode(fields).map_err(malformed)?.1 {
                SET_UP => {
                    self.setting_up = self.setting_up.saturating_sub(1);
                    self.status.ready = self.setting_up == 0;
                }
                CLOSE => self.status.closed = true,
                id => self.status.confirmed += self.sender.as_mut().map_or(0, |it| it.confirm(id)),
            },
            type_code::EXCEPTION_RESPONSE => {
                let (_, response) = ExceptionResponse::parse(fields, VERSION).map_err(malformed)?;
                return Err(refusal(Some(response.exception)));
            }
            type_code::CONNECTION_ERROR => {
                let (_, error) = ConnectionError::parse(fields, VERSION).map_err(malformed)?;
                return Err(refusal(error.exception));
            }
            _ => {}
        }
        Ok(())
    }
}

impl Client for OpenWireClient<'_> {
    fn handle_input(
        &mut self,
        input: &mut BytesMut,
        messages: &mut Vec<ReceivedMessage>,
        output: &mut Output,
    ) -> Result<(), Error> {
        while let Some(frame) =
            self.decoder.decode(input, &mut HeapSpool).map_err(Error::protocol)?
        {
            let Frame::Whole(frame) = frame else { return Err(Error::Altered) };
            self.handle_frame(&frame, messages, output)?;
        }
        self.receiver.acknowledge_batches(output);
        Ok(())
    }

    fn credit(&self) -> u64 {
        u64::MAX
    }

    fn send(&mut self, stamps: &[Stamp], output: &mut Output) {
        if let Some(sender) = &mut self.sender {
            sender.send(stamps, output);
        }
    }

    fn heart_beat(&mut self, output: &mut Output) {
        if self.status.ready {
            write(&KeepAliveInfo {}, output);
        }
    }

    fn close(&mut self, output: &mut Output) {
        let id = ConnectionId { value: Text(self.connection_id.as_bytes()) };
        let removal =
            RemoveInfo { object_id: ObjectId::Connection(id), last_delivered_sequence_id: -2 };
        request(CLOSE, &removal, output);
    }

    fn status(&self) -> Status {
        self.status
    }
}

/// Writes a command that needs no response.
#[inline]
fn write<'a>(command: &impl Command<'a>, output: &mut Output) {
    command.write_frame(CommandHeader::default(), VERSION, output.frames());
}

/// Writes a command whose response will have this id.
fn request<'a>(id: i32, command: &impl Command<'a>, output: &mut Output) {
    command.write_frame(CommandHeader { id, response_required: true }, VERSION, output.frames());
}

/// Returns the destination that an address such as `/topic/prices` names.
fn destination(address: &str) -> WireDestination<'static> {
    match Address::parse(address, |_| Kind::Queue) {
        Ok(parsed) => WireDestination::from(&parsed).into_owned(),
        // The broker says what is wrong with it.
        Err(_) => WireDestination { kind: Kind::Queue, name: address.to_owned().into() },
    }
}

fn refusal(exception: Option<Exception<'_>>) -> Error {
    let text = exception.map(|thrown| thrown.message.unwrap_or(thrown.class).into_owned());
    Error::Refused(text.unwrap_or_default())
}
