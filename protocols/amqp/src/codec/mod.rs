//! AMQP's type system and frame encodings (parts 1 and 2).
//!
//! An [`Item`] is one encoded value whose content has not been parsed. [`Decode`] reads the fields
//! of frames directly from items, without building a tree. [`decode_value`] validates a value of
//! any type against limits, and builds a [`Value`](ferrymq_jms::Value) from it.

mod composite;
pub mod descriptor;
mod encode;
mod error;
mod field;
mod format_code;
pub mod frame;
mod heap;
mod item;
mod performative;
mod plain_transfer;
pub mod sasl;
mod state;
mod terminus;
mod value;

pub(crate) use composite::{Composite, FieldWriter, composite};
pub use encode::Encode;
pub(crate) use encode::{Compound, write_binary_prefix, write_string_prefix};
pub use error::{DecodeError, Error, condition};
pub use field::{Decode, Encoded, Fields, Symbol, SymbolRef, Symbols};
pub use item::{Item, Items};
pub use performative::{
    Attach, Begin, Close, Detach, Disposition, End, Flow, Open, Performative, ReceiverSettleMode,
    Role, SenderSettleMode, Transfer,
};
pub(crate) use plain_transfer::PlainTransfer;
pub use state::{Declare, DeliveryState, Discharge, Outcome, TxnId};
pub use terminus::{AnyTarget, Coordinator, Source, Target};
pub(crate) use value::Validator;
pub use value::decode_value;
