//! Negotiates the protocol on a messaging port: detects STOMP or AMQP, inside a WebSocket if the
//! client asks for one.

use std::future::poll_fn;
use std::pin::Pin;

use bytes::BytesMut;
use ferrymq_jms::{CloseReason, Condition};
use ferrymq_net::{Protocol, Stream, Upgrade};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio_util::io::poll_read_buf;

use super::acceptor::Acceptor;
use super::detect::{Detected, detect};

/// Returns the client's protocol and the bytes read so far, or `None` if the client disconnects
/// before its protocol is known.
pub(super) async fn read(
    stream: &mut Stream,
    acceptor: &Acceptor,
    login_size: usize,
) -> Result<Option<(Protocol, BytesMut)>, CloseReason> {
    let mut input = BytesMut::with_capacity(512);
    let mut detected = read_until_detected(stream, &mut input).await?;
    if detected == Some(Detected::Http) {
        upgrade(stream, &mut input, acceptor, login_size).await?;
        detected = read_until_detected(stream, &mut input).await?;
    }
    if detected == Some(Detected::Amqp) {
        // The SASL mechanisms that the broker is about to offer depend on the users.
        acceptor.authenticator.refresh().await;
    }
    Ok(detected.map(|detected| match detected {
        Detected::Amqp => (Protocol::Amqp, input),
        Detected::Stomp | Detected::Http => (Protocol::Stomp, input),
    }))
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
    let (status, condition, why) = match Upgrade::read(stream, input, login_size).await {
        Ok(upgrade) => {
            match acceptor
                .origins
                .check_origin(upgrade.headers(), acceptor.authenticator.needs_login())
            {
                Ok(()) => {
                    let lost =
                        |error| CloseReason::Lost(format!("cannot open the WebSocket: {error}"));
                    return upgrade.accept(stream, input).await.map_err(lost);
                }
                Err(why) => {
                    let origin = upgrade.headers().get(http::header::ORIGIN);
                    let origin = origin.map(|origin| format!(": {origin:?}")).unwrap_or_default();
                    ("403 Forbidden", Condition::Forbidden, format!("{why}{origin}"))
                }
            }
        }
        Err(error) => {
            let ports = "this port takes STOMP and AMQP 1.0, and HTTP only to open a WebSocket";
            ("400 Bad Request", Condition::Malformed, format!("{ports}: {error}"))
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
