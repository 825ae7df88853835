//! The states of a delivery (section 3.4), and transactions (section 4.5).

use super::field::codec;
use super::{
    Decode, DecodeError, Encode, Encoded, Error, FieldWriter, Item, composite, descriptor,
};

/// The id of a transaction, held without an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// The alignment lets types that contain an id be moved in whole words.
#[repr(align(8))]
pub struct TxnId {
    length: u32,
    octets: [u8; 36],
}

impl Default for TxnId {
    fn default() -> Self {
        Self { length: 0, octets: [0; _] }
    }
}

impl TxnId {
    /// Creates an id, or returns `None` for more than 36 octets. The standard allows 32, but
    /// Artemis uses the text of a UUID.
    pub fn new(octets: &[u8]) -> Option<Self> {
        let mut id = Self { length: octets.len().try_into().ok()?, ..Self::default() };
        id.octets.get_mut(..octets.len())?.copy_from_slice(octets);
        Some(id)
    }

    /// Returns the octets of the id.
    pub fn octets(&self) -> &[u8] {
        &self.octets[..self.length as usize]
    }
}

/// The terminal state of a delivery.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// The receiver has processed the message.
    Accepted,
    /// The message is invalid, and cannot be processed.
    Rejected(Option<Box<Error>>),
    /// The receiver has not acted on the message.
    Released,
    /// The receiver has not processed the message, and says how to redeliver it.
    Modified {
        /// Whether the attempt counts as a failed delivery.
        delivery_failed: bool,
        /// Whether the message must not be delivered on this link again.
        undeliverable_here: bool,
    },
    /// The message was a [`Declare`], and this is the id of the new transaction.
    Declared(TxnId),
}

impl Outcome {
    /// Returns a `rejected` outcome with an error.
    pub fn rejected(error: impl Into<Error>) -> Self {
        Self::Rejected(Some(Box::new(error.into())))
    }

    #[inline]
    fn from_list(descriptor: u64, list: Item<'_>) -> Result<Self, DecodeError> {
        let mut fields = list.list()?;
        Ok(match descriptor {
            descriptor::ACCEPTED => Self::Accepted,
            descriptor::RELEASED => Self::Released,
            descriptor::REJECTED => {
                let error = Option::<Error>::decode(fields.field()?)?;
                Self::Rejected(error.map(|error| Box::new(error.truncated())))
            }
            descriptor::MODIFIED => Self::Modified {
                delivery_failed: Option::decode(fields.field()?)?.unwrap_or(false),
                undeliverable_here: Option::decode(fields.field()?)?.unwrap_or(false),
            },
            descriptor::DECLARED => Self::Declared(TxnId::decode(fields.field()?)?),
            _ => return Err(DecodeError::UnknownDescriptor),
        })
    }
}

/// The state of a delivery at one end of its link.
#[derive(Clone, Debug, PartialEq)]
pub enum DeliveryState {
    /// The message has arrived up to this section number, and this offset within the section.
    Received(u32, u64),
    /// The delivery has reached a terminal state.
    Outcome(Outcome),
    /// The delivery belongs to a transaction, and gets this outcome if the transaction commits.
    Transactional(TxnId, Option<Outcome>),
}

impl From<Outcome> for DeliveryState {
    #[inline]
    fn from(outcome: Outcome) -> Self {
        Self::Outcome(outcome)
    }
}

/// Writes a composite from a list of field values.
macro_rules! write_fields {
    ($out:ident, $descriptor:ident $(, $field:expr)*) => {{
        let fields: &[&dyn Fn(&mut FieldWriter<'_>)] = &[$(&|writer| writer.field($field)),*];
        let mut writer = FieldWriter::new(descriptor::$descriptor, $out);
        fields.iter().for_each(|write| write(&mut writer));
        writer.end();
    }};
}

codec! {
    TxnId: |item| {
        let too_long = DecodeError::Invalid("a transaction id is longer than 36 bytes");
        TxnId::new(Decode::decode(item)?).ok_or(too_long)
    }, |id, out| id.octets().encode(out);

    Outcome: |item| {
        let (descriptor, list) = item.described()?;
        Self::from_list(descriptor, list)
    }, |outcome, out| match outcome {
        Self::Accepted => write_fields!(out, ACCEPTED),
        Self::Released => write_fields!(out, RELEASED),
        Self::Rejected(None) => write_fields!(out, REJECTED),
        Self::Rejected(Some(error)) => write_fields!(out, REJECTED, &**error),
        Self::Modified { delivery_failed, undeliverable_here } => {
            write_fields!(out, MODIFIED, delivery_failed, undeliverable_here)
        }
        Self::Declared(id) => write_fields!(out, DECLARED, id),
    };

    DeliveryState: |item| {
        let (descriptor, list) = item.described()?;
        let mut fields = list.list()?;
        Ok(match descriptor {
            descriptor::RECEIVED => {
                Self::Received(u32::decode(fields.field()?)?, u64::decode(fields.field()?)?)
            }
            descriptor::TRANSACTIONAL_STATE => {
                let id = TxnId::decode(fields.field()?)?;
                Self::Transactional(id, Option::decode(fields.field()?)?)
            }
            _ => Self::Outcome(Outcome::from_list(descriptor, list)?),
        })
    }, |state, out| match state {
        Self::Received(section, offset) => write_fields!(out, RECEIVED, section, offset),
        Self::Outcome(outcome) => outcome.encode(out),
        Self::Transactional(id, outcome) => write_fields!(out, TRANSACTIONAL_STATE, id, outcome),
    };
}

composite! {
    /// The body of a message that asks a coordinator for a transaction.
    Declare = descriptor::DECLARE, "declare" {
        global_id: Option<Encoded>,
    }

    /// The body of a message that commits a transaction or, with `fail`, rolls it back.
    Discharge = descriptor::DISCHARGE, "discharge" {
        txn_id: TxnId,
        fail: Option<bool>,
    }
}
