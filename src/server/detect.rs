//! Detects a connection's protocol from its first bytes.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Detected {
    Amqp,
    Stomp,
    Http,
}

/// Longer than any HTTP method or STOMP command.
const LONGEST_WORD: usize = 20;

/// Returns the protocol, or `None` if more bytes are needed. Unknown input is treated as STOMP,
/// whose error frame is plain text that a person at a terminal can read.
pub(super) fn detect(bytes: &[u8]) -> Option<Detected> {
    let word = bytes.iter().take_while(|byte| byte.is_ascii_uppercase()).count();
    match bytes.split_at(word) {
        _ if bytes.starts_with(b"AMQP") => Some(Detected::Amqp),
        (_, [] | [b' ']) if word < LONGEST_WORD => None,
        ([_, ..], [b' ', target, ..]) if target.is_ascii_graphic() => Some(Detected::Http),
        _ => Some(Detected::Stomp),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_prefix_of_the_first_frame_is_taken_for_another_protocol() {
        for (first_frame, protocol) in [
            (&b"AMQP\x03\x01\0\0"[..], Detected::Amqp),
            (b"CONNECT\n", Detected::Stomp),
            (b"\r\nSTOMP\r\n", Detected::Stomp),
            (b"CONNECT example.org:443 HTTP/1.1", Detected::Http),
            (b"POST / HTTP/1.1", Detected::Http),
        ] {
            assert_eq!(detect(first_frame), Some(protocol));
            for end in 0..first_frame.len() {
                assert!(detect(&first_frame[..end]).is_none_or(|found| found == protocol));
            }
        }
    }
}
