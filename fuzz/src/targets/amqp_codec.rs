//! Fuzzes the AMQP codec. The input is decoded as a value, as a frame or frame body, and as a
//! message. Whatever decodes must survive a round trip, and a valid message must translate to both
//! protocols.

use std::fmt::Debug;

use ferrymq_amqp::codec::frame::{self, Frame};
use ferrymq_amqp::codec::{Decode, Encode, Item, Performative, decode_value, sasl};
use ferrymq_jms::Limits;

use super::amqp_connection::sample_frames;
use crate::samples::{amqp_messages, limits, read_amqp};
use crate::translation;

pub(super) const DICTIONARY: &str = "amqp:data:binary amqp:amqp-value:* amqp:open:list amqp:header:list \
    x-opt-delivery-time x-opt-original-destination application/x-java-serialized-object property. \
    content-length JMSXGroupID _AMQ_DUPL_ID x-delay ID:AMQP_ULONG:";

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let frames = sample_frames();
    let bodies = frames.iter().map(|frame| frame[frame::EMPTY.len()..].to_vec());
    bodies.chain(frames.first().cloned()).chain(amqp_messages()).collect()
}

fn encoded(value: &impl Encode) -> Vec<u8> {
    let mut out = Vec::new();
    value.encode(&mut out);
    out
}

/// Compares two values as text, so that a NaN equals itself.
fn assert_same(read: &impl Debug, again: &impl Debug) {
    assert_eq!(format!("{read:?}"), format!("{again:?}"));
}

pub(super) fn check(input: &[u8]) {
    if let Ok((_, value)) = decode_value(input, &limits()) {
        let written = encoded(&value);
        let (rest, again) =
            decode_value(&written, &Limits::default()).expect("an encoded value decodes again");
        assert!(rest.is_empty());
        assert_same(&value, &again);
    }
    let body = Frame::parse(input, 4096).ok().flatten().map_or(input, |frame| frame.body);
    if let Ok((payload, item)) = Item::parse(body) {
        assert_eq!([&encoded(&item), payload].concat(), body);
        macro_rules! round_trip {
            ($($kind:ty),*) => {$(
                if let Ok(read) = <$kind>::decode(item) {
                    let written = encoded(&read);
                    let again = Item::parse(&written).and_then(|(_, item)| <$kind>::decode(item));
                    assert_eq!(again, Ok(read));
                }
            )*};
        }
        round_trip!(Performative<'_>, sasl::Mechanisms, sasl::Init<'_>, sasl::Outcome<'_>);
        round_trip!(sasl::Challenge<'_>, sasl::Response<'_>);
    }
    if let Ok(incoming) = read_amqp(input, &limits()) {
        translation::check(incoming);
    }
}
