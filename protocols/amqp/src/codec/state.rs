//! The states of a delivery (section 3.4), and transactions (section 4.5).

use super::field::codec;
use super::{
    Decode, DecodeError, Encode, Encoded, Error, FieldWriter, Item, composite, descriptor,
};

/// The id of a transaction, held without an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// Aligned, so that what holds one is moved in whole words.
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
    /// The id of these octets, of which there may be 36. The standard allows 32, and Artemis
    /// uses the text of a UUID.
    pub fn new(octets: &[u8]) -> Option<Self> {
        let mut id = Self { length: octets.len().try_into().ok()?, ..Self::default() };
        id.octets.get_mut(..octets.len())?.copy_from_slice(octets);
        Some(id)
    }

    /// Its octets.
    pub fn octets(&self) -> &[u8] {
        &self.octets[..self.length as usize]
    }
}

/// How a delivery ended.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// It was processed.
    Accepted,
    /// It is invalid, and cannot be processed.
    Rejected(Option<Box<Error>>),
    /// It was not acted on.
    Released,
    /// It was not processed.
    Modified {
        /// The attempt counts as a failed one.
        delivery_failed: bool,
        /// It must not come over this link again.
        undeliverable_here: bool,
    },
    /// It was a [`Declare`], and this is the new transaction.
    Declared(TxnId),
}

impl Outcome {
    /// A rejection that gives its cause.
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
                Self::Rejected(error.map(|error| Box::new(error.abridged())))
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

/// What one end knows of a delivery.
#[derive(Clone, Debug, PartialEq)]
pub enum DeliveryState {
    /// It has arrived up to this section, and this offset within it.
    Received(u32, u64),
    /// It has ended.
    Outcome(Outcome),
    /// It is part of a transaction, and has this outcome if that commits.
    Transactional(TxnId, Option<Outcome>),
}

impl From<Outcome> for DeliveryState {
    #[inline]
    fn from(outcome: Outcome) -> Self {
        Self::Outcome(outcome)
    }
}

/// Writes a composite whose fields are at hand.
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
