//! An OpenWire client that sends exactly the commands that a test gives it.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicUsize, Ordering};

use ferrymq_jms::Kind;
use ferrymq_openwire::codec::command::{
    ConnectionError, ConnectionInfo, ConsumerInfo, ExceptionResponse,
};
use ferrymq_openwire::codec::{
    Command, CommandHeader, ConnectionId, ConsumerId, Dispatch, MessageHead, Structure, Text,
    Version, WireDestination, WireFormatInfo, WireMessage, type_code,
};

use crate::common::{Broker, PASSWORD, TIMEOUT};

pub(crate) const VERSION: Version = Version::MAX;
pub(crate) const SYNCHRONOUS: CommandHeader = CommandHeader { id: 1, response_required: true };

/// The size of a frame's type code and its command header.
const FRAME_START: usize = 6;

pub(crate) struct OpenWire {
    pub(crate) stream: TcpStream,
    pub(crate) id: String,
}

pub(crate) fn destination(kind: Kind, name: &str) -> WireDestination<'_> {
    WireDestination { kind, name: name.into() }
}

/// Returns a persistent bytes message for the queue `q`, whose sender waits for the response.
pub(crate) fn message(content: &[u8]) -> WireMessage<'_> {
    let destination = destination(Kind::Queue, "q");
    WireMessage {
        type_code: type_code::BYTES_MESSAGE,
        header: SYNCHRONOUS,
        head: MessageHead { destination, persistent: true, ..MessageHead::default() },
        content: Some(content),
        ..WireMessage::default()
    }
}

/// Returns the message in a dispatch's frame.
pub(crate) fn dispatched(frame: &[u8]) -> WireMessage<'_> {
    Dispatch::parse(&frame[FRAME_START..], VERSION).unwrap().1.message.unwrap()
}

impl OpenWire {
    /// Connects and offers this wire version, but does not log in.
    pub(crate) fn dial(broker: &Broker, version: i32) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let stream = TcpStream::connect(broker.address).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.set_nodelay(true).unwrap();
        let mut client =
            Self { stream, id: format!("ID:{}", COUNT.fetch_add(1, Ordering::Relaxed)) };
        let (provider_name, provider_version) = (None, None);
        let offer =
            WireFormatInfo { version, max_inactivity_ms: 0, provider_name, provider_version };
        client.write_with(|out| offer.write_frame(out));
        client
    }

    pub(crate) fn connect(broker: &Broker) -> Self {
        let mut client = Self::dial(broker, VERSION.number());
        client.log_in(None, false).unwrap();
        client
    }

    pub(crate) fn log_in(
        &mut self,
        user: Option<&str>,
        failover_reconnect: bool,
    ) -> Result<(), String> {
        let id = self.id.clone();
        self.request(&ConnectionInfo {
            connection_id: ConnectionId { value: Text(id.as_bytes()) },
            user_name: user.map(Into::into),
            password: user.map(|_| PASSWORD.into()),
            failover_reconnect,
            ..ConnectionInfo::default()
        })
    }

    pub(crate) fn write_with(&mut self, encode: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = Vec::new();
        encode(&mut bytes);
        self.stream.write_all(&bytes).unwrap();
    }

    pub(crate) fn request<'a>(&mut self, command: &impl Command<'a>) -> Result<(), String> {
        self.write_with(|out| command.write_frame(SYNCHRONOUS, VERSION, out));
        self.answer()
    }

    pub(crate) fn send(&mut self, message: &WireMessage<'_>) -> Result<(), String> {
        self.write_with(|out| message.write_frame(VERSION, out));
        self.answer()
    }

    pub(crate) fn subscribe(
        &mut self,
        kind: Kind,
        name: &str,
        prefetch_size: i32,
    ) -> Result<(), String> {
        let (consumer_id, destination) = (ConsumerId::default(), destination(kind, name));
        self.request(&ConsumerInfo {
            consumer_id,
            destination,
            prefetch_size,
            ..Default::default()
        })
    }

    /// Returns the next frame, unless the broker has closed the connection.
    pub(crate) fn read(&mut self) -> Option<Vec<u8>> {
        let mut length = [0; 4];
        if self.stream.read(&mut length[..1]).unwrap() == 0 {
            return None;
        }
        self.stream.read_exact(&mut length[1..]).unwrap();
        let mut frame = vec![0; u32::from_be_bytes(length) as usize];
        self.stream.read_exact(&mut frame).unwrap();
        Some(frame)
    }

    /// Reads up to the next response or error. An error is its class and its message.
    pub(crate) fn answer(&mut self) -> Result<(), String> {
        loop {
            let frame = self.read().expect("an answer before the end");
            let fields = &frame[FRAME_START..];
            let exception = match frame[0] {
                type_code::RESPONSE => return Ok(()),
                type_code::EXCEPTION_RESPONSE => {
                    ExceptionResponse::parse_all(fields, VERSION).unwrap().exception
                }
                type_code::CONNECTION_ERROR => {
                    ConnectionError::parse_all(fields, VERSION).unwrap().exception.unwrap()
                }
                _ => continue,
            };
            return Err(format!("{}: {}", exception.class, exception.message.unwrap()));
        }
    }

    /// Reads up to the next dispatch, and returns its frame.
    pub(crate) fn receive(&mut self) -> Vec<u8> {
        let is_dispatch = |frame: &Vec<u8>| frame[0] == type_code::MESSAGE_DISPATCH;
        std::iter::from_fn(|| self.read()).find(is_dispatch).expect("a dispatch")
    }

    pub(crate) fn expect_close(&mut self) {
        while self.read().is_some() {}
    }
}

#[track_caller]
pub(crate) fn assert_refused(result: Result<(), String>, cause: &str) {
    let error = result.unwrap_err();
    assert!(error.contains(cause), "{error}");
}

pub(crate) fn zlib(plain: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::best());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}
