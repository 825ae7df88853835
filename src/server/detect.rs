//! Detects a connection's protocol from its first bytes.

use http::{HeaderMap, header};

use super::unsupported::{CORE_HEADER, Unsupported};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Detected {
    Amqp,
    Stomp,
    OpenWire,
    Http,
    Unsupported(Unsupported),
}

/// Longer than any HTTP method or STOMP command.
const LONGEST_WORD: usize = 20;

/// Returns the protocol, or `None` if more bytes are needed. Unknown input is treated as STOMP,
/// whose error frame is plain text that a person at a terminal can read.
pub(super) fn detect(bytes: &[u8]) -> Option<Detected> {
    let unsupported = |protocol| Some(Detected::Unsupported(protocol));
    match bytes {
        [b'A', b'M', b'Q', b'P', version @ ..] => match version.get(..4)? {
            [0, 0, 9, 1] | [1, 1, ..] => unsupported(Unsupported::EarlyAmqp),
            _ => Some(Detected::Amqp),
        },
        _ if bytes.starts_with(CORE_HEADER) => unsupported(Unsupported::ArtemisCore),
        // OpenWire's first command follows its size, which is four bytes and below 64 KiB.
        [0] => None,
        [0, 0, rest @ ..] if begins(rest.get(2..)?, b"\x01ActiveMQ")? => Some(Detected::OpenWire),
        [0x10, connect @ ..] => detect_mqtt(connect),
        // SockJS wraps each STOMP frame in a JSON array.
        _ if begins(bytes, b"[\"")? => unsupported(Unsupported::SockJs),
        _ => detect_text(bytes),
    }
}

/// Returns whether `bytes` begins with `prefix`, or `None` if that depends on more bytes.
fn begins(bytes: &[u8], prefix: &[u8]) -> Option<bool> {
    let matches = bytes.iter().zip(prefix).all(|(byte, expected)| byte == expected);
    (!matches || bytes.len() >= prefix.len()).then_some(matches)
}

/// Examines what follows the first byte of an MQTT CONNECT: a length of one to four bytes, the name
/// of the protocol, and its version.
fn detect_mqtt(connect: &[u8]) -> Option<Detected> {
    let length_size = 1 + connect.iter().take(3).take_while(|byte| **byte >= 0x80).count();
    let name = connect.get(length_size..)?;
    Some(if begins(name, b"\0\x04MQTT\x05")? {
        Detected::Unsupported(Unsupported::Mqtt5)
    } else if begins(name, b"\0\x04MQTT")? || begins(name, b"\0\x06MQIsdp")? {
        Detected::Unsupported(Unsupported::Mqtt3)
    } else {
        Detected::Stomp
    })
}

fn detect_text(bytes: &[u8]) -> Option<Detected> {
    let word = bytes.iter().take_while(|byte| byte.is_ascii_uppercase()).count();
    match bytes.split_at(word) {
        (_, [] | [b' ']) if word < LONGEST_WORD => None,
        ([_, ..], [b' ', target, ..]) if target.is_ascii_graphic() => Some(Detected::Http),
        _ => Some(Detected::Stomp),
    }
}

/// Returns whether an HTTP request is for a path that SockJS defines: `info`, which its clients ask
/// for first, or `<server>/<session>/<transport>`. Any other client may open a WebSocket on the
/// first kind of path, so that one counts only if the request is not an upgrade.
pub(super) fn sockjs_path(request: &[u8]) -> Option<SockJsPath> {
    let target = request.split(|byte| *byte == b' ').nth(1)?;
    let path = target.split(|byte| *byte == b'?').next()?;
    let mut segments = path.rsplit(|byte| *byte == b'/');
    match (segments.next()?, segments.nth(1)) {
        (b"info", _) => Some(SockJsPath::Info),
        (b"websocket" | b"xhr" | b"xhr_streaming", Some(server @ [_, _, _])) => {
            server.iter().all(u8::is_ascii_digit).then_some(SockJsPath::Session)
        }
        _ => None,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SockJsPath {
    Info,
    Session,
}

/// Detects an unsupported protocol from the request that opens a WebSocket. Such a client would
/// send no first bytes: SockJS waits for the server, and MQTT needs its subprotocol to be chosen.
pub(super) fn detect_in_upgrade(
    path: Option<SockJsPath>,
    headers: &HeaderMap,
) -> Option<Unsupported> {
    let lists = headers.get_all(header::SEC_WEBSOCKET_PROTOCOL);
    let mut offered =
        lists.iter().flat_map(|list| list.to_str().unwrap_or("").split(',')).peekable();
    match offered.peek() {
        None => (path == Some(SockJsPath::Session)).then_some(Unsupported::SockJs),
        Some(_) => {
            offered.all(|name| name.trim().starts_with("mqtt")).then_some(Unsupported::Mqtt3)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_prefix_of_the_first_frame_is_taken_for_another_protocol() {
        let unsupported = Detected::Unsupported;
        for (first_frame, protocol) in [
            (&b"AMQP\x03\x01\0\0"[..], Detected::Amqp),
            (b"CONNECT\n", Detected::Stomp),
            (b"\r\nSTOMP\r\n", Detected::Stomp),
            (b"\0\0\0\0\0", Detected::Stomp),
            (b"\x10\xff\xff\xff\xff\xff", Detected::Stomp),
            (b"CONNECT example.org:443 HTTP/1.1", Detected::Http),
            (b"POST / HTTP/1.1", Detected::Http),
            (b"AMQP\0\0\x09\x01", unsupported(Unsupported::EarlyAmqp)),
            (b"AMQP\x01\x01\0\x0a", unsupported(Unsupported::EarlyAmqp)),
            (b"ARTEMIS\0\0\0\x15", unsupported(Unsupported::ArtemisCore)),
            (b"\0\0\x01\x5e\x01ActiveMQ\0\0\0\x0c", Detected::OpenWire),
            (b"\x10\x0c\0\x04MQTT\x04", unsupported(Unsupported::Mqtt3)),
            (b"\x10\x0e\0\x06MQIsdp\x03", unsupported(Unsupported::Mqtt3)),
            (b"\x10\x80\x01\0\x04MQTT\x05", unsupported(Unsupported::Mqtt5)),
            (b"[\"CONNECT\\n", unsupported(Unsupported::SockJs)),
        ] {
            assert_eq!(detect(first_frame), Some(protocol));
            for end in 0..first_frame.len() {
                assert!(detect(&first_frame[..end]).is_none_or(|found| found == protocol));
            }
        }
    }
}
