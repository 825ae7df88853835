//! Negotiates the protocol on a messaging port: detects STOMP, AMQP or OpenWire, inside a WebSocket
//! if the client asks for one.

use std::future::poll_fn;
use std::pin::Pin;

use bytes::BytesMut;
use ferrymq_jms::{CloseReason, Condition};
use ferrymq_net::{Protocol, Stream, Upgrade};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio_util::io::poll_read_buf;

use super::acceptor::Acceptor;
use super::detect::{Detected, detect, detect_in_upgrade, sockjs_path};
use super::unsupported::Unsupported;

/// The client's protocol, and the bytes read so far.
pub(super) type Negotiated = (Result<Protocol, Unsupported>, BytesMut);

/// Reads until the client's protocol is known. Returns `None` if the client disconnects first.
pub(super) async fn read(
    stream: &mut Stream,
    acceptor: &Acceptor,
    login_size: usize,
) -> Result<Option<Negotiated>, CloseReason> {
    let mut input = BytesMut::with_capacity(512);
    let mut detected = read_until_detected(stream, &mut input).await?;
    if detected == Some(Detected::Http) {
        upgrade(stream, &mut input, acceptor, login_size).await?;
        detected = read_until_detected(stream, &mut input).await?;
    }
    let protocol = match detected {
        None => return Ok(None),
        Some(Detected::Amqp) => {
            // The SASL mechanisms that the broker is about to offer depend on the users.
            acceptor.authenticator.refresh().await;
            Ok(Protocol::Amqp)
        }
        Some(Detected::OpenWire) => Ok(Protocol::OpenWire),
        Some(Detected::Stomp | Detected::Http) => Ok(Protocol::Stomp),
        Some(Detected::Unsupported(protocol)) => Err(protocol),
    };
    Ok(Some((protocol, input)))
}

async fn read_until_detected(
    stream: &mut Stream,
    input: &mut BytesMut,
) -> Result<Option<Detected>, CloseReason> {
    let lost = |error| CloseReason::Lost(format!("cannot read: {error}"));
    while detect(input).is_none() {
        input.reserve(512);
        let read = poll_fn(|task| {
            let read = poll_read_buf(Pin::new(&mut *stream), task, input);
            // A WebSocket may have a pong to write. If the write fails, the next read fails too.
            let _ = Pin::new(&mut *stream).poll_flush(task);
            read
        });
        if read.await.map_err(lost)? == 0 {
            break;
        }
    }
    Ok(detect(input))
}

/// Accepts a WebSocket upgrade. Any other HTTP request is answered and closed, so that a web page
/// cannot have a request's body read as protocol frames.
async fn upgrade(
    stream: &mut Stream,
    input: &mut BytesMut,
    acceptor: &Acceptor,
    login_size: usize,
) -> Result<(), CloseReason> {
    const BAD_REQUEST: &str = "400 Bad Request";
    let unsupported =
        |protocol: Unsupported| (BAD_REQUEST, Condition::Unsupported, protocol.advice());
    let sockjs = sockjs_path(input);
    let (status, condition, why) = match Upgrade::read(stream, input, login_size).await {
        Ok(upgrade) => {
            let (headers, needs_login) = (upgrade.headers(), acceptor.authenticator.needs_login());
            if let Some(protocol) = detect_in_upgrade(sockjs, headers) {
                unsupported(protocol)
            } else if let Err(why) = acceptor.origins().check_origin(headers, needs_login) {
                let origin = headers.get(http::header::ORIGIN);
                let origin = origin.map(|origin| format!(": {origin:?}")).unwrap_or_default();
                ("403 Forbidden", Condition::Forbidden, format!("{why}{origin}"))
            } else {
                let lost = |error| CloseReason::Lost(format!("cannot open the WebSocket: {error}"));
                return upgrade.accept(stream, input).await.map_err(lost);
            }
        }
        Err(_) if sockjs.is_some() => unsupported(Unsupported::SockJs),
        Err(error) => {
            let ports =
                "this port takes STOMP, AMQP 1.0 and OpenWire, and HTTP only to open a WebSocket";
            (BAD_REQUEST, Condition::Malformed, format!("{ports}: {error}"))
        }
    };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain\r\nX-Content-Type-Options: nosniff\r\n\
         Sec-WebSocket-Version: 13\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{why}\n",
        why.len() + 1
    );
    let _ = stream.write_all(response.as_bytes()).await;
    Err(CloseReason::Refused(condition.because(why)))
}
