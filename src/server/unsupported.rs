//! The protocols of other brokers that FerryMQ recognises, so that it can fail their clients at
//! once and log what to use instead.

use std::io;
use std::time::Duration;

use bytes::BufMut;
use ferrymq_amqp::codec::frame::AMQP_HEADER;
use ferrymq_net::Stream;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

/// How long a refusal may take. A Core client shows its program an error message only in answer to
/// a request, so the broker has to wait for the first one.
const REFUSAL_TIME: Duration = Duration::from_secs(3);

/// The first bytes of a Core client.
pub(super) const CORE_HEADER: &[u8] = b"ARTEMIS";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unsupported {
    ArtemisCore,
    /// AMQP 0-9-1, or another version before 1.0.
    EarlyAmqp,
    /// MQTT 3.1 or 3.1.1.
    Mqtt3,
    Mqtt5,
    SockJs,
}

impl Unsupported {
    /// Returns the sentence that names the protocol and its replacement.
    pub(super) fn advice(self) -> String {
        const QPID_JMS: &str = "Qpid JMS with an amqp:// URL, or another AMQP 1.0 or STOMP client";
        let (protocol, replacement) = match self {
            Self::ArtemisCore => ("Artemis Core", QPID_JMS),
            Self::EarlyAmqp => {
                ("AMQP 0-9-1, or any AMQP before 1.0", "an AMQP 1.0 or STOMP client")
            }
            Self::Mqtt3 | Self::Mqtt5 => ("MQTT", "a STOMP or AMQP 1.0 client"),
            Self::SockJs => ("SockJS", "STOMP over a plain WebSocket, with a ws:// or wss:// URL"),
        };
        format!("FerryMQ does not support {protocol}; use {replacement}")
    }

    /// Fails the client in the way that its protocol reports best. `input` is what it has sent.
    pub(super) async fn refuse(self, stream: &mut Stream, input: &[u8]) -> io::Result<()> {
        let advice = self.advice();
        let answer = async {
            match self {
                Self::ArtemisCore => refuse_core(stream, input, &advice).await,
                // Every version of AMQP has the server answer with a header that it supports.
                Self::EarlyAmqp => stream.write_all(&AMQP_HEADER).await,
                // This CONNACK has the return code "unacceptable protocol version".
                Self::Mqtt3 => stream.write_all(&[0x20, 2, 0, 1]).await,
                Self::Mqtt5 => stream.write_all(&mqtt5_connack(&advice)).await,
                // The client reports that its WebSocket has closed.
                Self::SockJs => Ok(()),
            }
        };
        tokio::time::timeout(REFUSAL_TIME, answer).await?
    }
}

/// Returns a CONNACK with the reason code "unsupported protocol version" and a reason string. The
/// reason must be short enough for each length to fit in seven bits.
fn mqtt5_connack(reason: &str) -> Vec<u8> {
    let length = reason.len() as u8;
    [&[0x20, length + 6, 0, 0x84, length + 3, 0x1f, 0, length], reason.as_bytes()].concat()
}

/// Answers a Core client's subscription to the cluster's topology, and then its first request with
/// an exception. Without the topology it would wait for 30 seconds, even on a closed connection.
async fn refuse_core(stream: &mut Stream, input: &[u8], reason: &str) -> io::Result<()> {
    const SUBSCRIBE_TOPOLOGY: [u8; 2] = [112, 113];
    /// The packet's type, channel 0, and the last node, which has no name and no connectors.
    const EMPTY_TOPOLOGY: [u8; 17] = [110, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1];
    const EXCEPTION: u8 = 20;
    const UNSUPPORTED_PACKET: u32 = 1;

    let mut packets = input.strip_prefix(CORE_HEADER).unwrap_or(input).chain(stream);
    let channel = loop {
        let size = packets.read_u32().await?;
        let (kind, channel) = (packets.read_u8().await?, packets.read_u64().await?);
        skip(&mut packets, size.saturating_sub(9)).await?;
        if channel != 0 {
            break channel;
        } else if SUBSCRIBE_TOPOLOGY.contains(&kind) {
            write_sized(packets.get_mut().1, &EMPTY_TOPOLOGY).await?;
        }
    };
    let mut response = vec![EXCEPTION];
    response.put_u64(channel);
    response.put_u32(UNSUPPORTED_PACKET);
    // The message is not null, and has its length first in characters and then in bytes.
    response.put_u8(1);
    response.put_u32(reason.len() as u32);
    response.put_u16(reason.len() as u16);
    response.put_slice(reason.as_bytes());
    write_sized(packets.get_mut().1, &response).await
}

async fn skip(input: &mut (impl AsyncRead + Unpin), size: u32) -> io::Result<u64> {
    tokio::io::copy(&mut input.take(size.into()), &mut tokio::io::sink()).await
}

/// Writes a Core packet after its size.
async fn write_sized(stream: &mut Stream, packet: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(packet.len() as u32).to_be_bytes(), packet].concat()).await?;
    stream.flush().await
}
