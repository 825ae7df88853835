//! The HTTP handshake that opens a WebSocket, for both the server and the client.

use std::io;

use bytes::{Buf, BytesMut};
use http::header::{SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_PROTOCOL};
use http::{HeaderMap, HeaderValue, StatusCode};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tungstenite::client::{ClientRequestBuilder, IntoClientRequest};
use tungstenite::handshake::machine::TryParse;
use tungstenite::handshake::{client, derive_accept_key, server};
use tungstenite::protocol::Role;

use super::websocket::WebSocket;
use super::{Protocol, Stream, Url};

/// The subprotocols, best first.
const SUBPROTOCOLS: [&str; 6] =
    ["v12.stomp", "v11.stomp", "v10.stomp", "stomp", "amqp", "AMQPWSB10"];

const MAX_RESPONSE: usize = 16 << 10;

/// A client's request for a WebSocket, on any path.
pub struct Upgrade {
    request: server::Request,
    response: server::Response,
}

impl Upgrade {
    /// Reads the rest of the request that starts in `input`. Its head may be `limit` bytes long.
    pub async fn read(stream: &mut Stream, input: &mut BytesMut, limit: usize) -> io::Result<Self> {
        let request: server::Request = read_head(stream, input, limit).await?;
        let mut response = server::create_response(&request).map_err(io::Error::other)?;
        let lists = request.headers().get_all(SEC_WEBSOCKET_PROTOCOL);
        let offered = || lists.iter().flat_map(|list| list.to_str().unwrap_or("").split(','));
        if let Some(best) =
            SUBPROTOCOLS.iter().find(|supported| offered().any(|name| name.trim() == **supported))
        {
            response.headers_mut().insert(SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(best));
        }
        Ok(Self { request, response })
    }

    /// Returns the request's headers.
    pub fn headers(&self) -> &HeaderMap {
        self.request.headers()
    }

    /// Accepts the upgrade. Any payload that followed the request is left in `input`, unframed.
    pub async fn accept(self, stream: &mut Stream, input: &mut BytesMut) -> io::Result<()> {
        let mut head = Vec::new();
        server::write_response(&mut head, &self.response).map_err(io::Error::other)?;
        stream.write_all(&head).await?;
        stream.flush().await?;
        let mut websocket = WebSocket::new(Role::Server);
        let payload = websocket.decode(input);
        *input = BytesMut::from(&input[..payload]);
        stream.upgrade(websocket);
        Ok(())
    }
}

/// Performs the client's side of the handshake.
pub(super) async fn request(stream: &mut Stream, url: &Url, path: &str) -> io::Result<()> {
    let uri = format!("ws://{}{path}", url.authority()).parse().map_err(io::Error::other)?;
    let subprotocol = if url.protocol == Protocol::Amqp { "amqp" } else { "v12.stomp" };
    let request = ClientRequestBuilder::new(uri).with_sub_protocol(subprotocol);
    let (head, key) = request
        .into_client_request()
        .and_then(client::generate_request)
        .map_err(io::Error::other)?;
    stream.write_all(&head).await?;
    stream.flush().await?;

    let mut input = BytesMut::new();
    let response: client::Response = read_head(stream, &mut input, MAX_RESPONSE).await?;
    let proof = response.headers().get(SEC_WEBSOCKET_ACCEPT);
    let mut websocket = WebSocket::new(Role::Client);
    // In both protocols the client sends first, so a payload at this point is an error.
    if response.status() != StatusCode::SWITCHING_PROTOCOLS
        || proof.is_none_or(|proof| *proof != derive_accept_key(key.as_bytes()))
        || websocket.decode(&mut input) > 0
    {
        return Err(io::Error::other(format!("no WebSocket was opened: {}", response.status())));
    }
    stream.upgrade(websocket);
    Ok(())
}

async fn read_head<T: TryParse>(
    stream: &mut Stream,
    input: &mut BytesMut,
    limit: usize,
) -> io::Result<T> {
    loop {
        let allowed = &input[..input.len().min(limit)];
        if let Some((size, head)) = T::try_parse(allowed).map_err(io::Error::other)? {
            input.advance(size);
            return Ok(head);
        } else if input.len() >= limit {
            let reason = format!("the HTTP head passes the limit of {limit} bytes (login_size)");
            return Err(io::Error::other(reason));
        }
        input.reserve(1 << 10);
        if stream.read_buf(input).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
}
