//! Reads an HTML form in which one field is the body of a message.
//!
//! A browser's encoding can make a body six times as large. That field is therefore decoded as it
//! arrives and goes to a spool, so that its limit is `message_size`, as in any other send.

use std::sync::Arc;

use axum::body::Body;
use bytes::Bytes;
use bytesize::ByteSize;
use ferrymq_jms::{Condition, Refusal};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use percent_encoding::percent_decode;
use tokio::time::timeout;

use crate::context::Context;
use crate::error::Error;
use crate::send::{BODY_TIMEOUT, Uploaded, chunks, upload};

/// The name of the field that is the body of a message.
pub(crate) const MESSAGE_FIELD: &str = "body";

/// The request extension from which a handler takes the value of the [`MESSAGE_FIELD`].
pub(crate) type UploadedField = Arc<Mutex<Option<Uploaded>>>;

/// Separates the value of the [`MESSAGE_FIELD`] from the rest of a form that arrives in chunks.
#[derive(Default)]
struct FormSplitter {
    /// The form so far, still encoded, with an empty value for the message.
    fields: Vec<u8>,
    /// The index in `fields` at which the last field begins.
    field_start: usize,
    is_in_message: bool,
    /// The end of the message so far, if it may be an incomplete escape.
    undecoded: Vec<u8>,
    is_after_return: bool,
}

/// Returns a form without the value of its [`MESSAGE_FIELD`], and that value. `limit` is the size
/// limit of the rest of the form.
pub(crate) async fn read(
    context: &Context,
    form: Body,
    limit: usize,
) -> Result<(Bytes, UploadedField), Error> {
    let (mut splitter, mut form) = (FormSplitter::default(), chunks(form).fuse());
    // The separator at the end completes the last field.
    let ended = form.by_ref().chain(stream::iter([Ok(Bytes::from_static(b"&"))]));
    let message = ended.map(|chunk| splitter.split(&chunk?, limit));
    match upload(context, message).await {
        Ok(message) if str::from_utf8(&message.bytes).is_err() => {
            Err(Error::bad_request(format!("the form field {MESSAGE_FIELD:?} is not UTF-8")))
        }
        Ok(message) => Ok((splitter.fields.into(), Arc::new(Some(message).into()))),
        Err(error) => {
            // A browser shows no response that comes before the end of its request.
            let _ =
                timeout(BODY_TIMEOUT, async { while let Some(Ok(_)) = form.next().await {} }).await;
            Err(error)
        }
    }
}

impl FormSplitter {
    /// Takes the next chunk of the form, and returns the part of the message that it completes.
    fn split(&mut self, chunk: &[u8], limit: usize) -> Result<Bytes, Refusal> {
        let (mut rest, mut message) = (chunk, Vec::new());
        while let Some((&byte, after)) = rest.split_first() {
            if self.is_in_message {
                let value = rest.split(|byte| *byte == b'&').next().unwrap_or_default();
                rest = &rest[value.len()..];
                self.is_in_message = rest.is_empty();
                self.decode(value, &mut message);
                continue;
            } else if self.fields.len() >= limit {
                let limit = ByteSize(limit as u64);
                let reason = format!("the fields other than the body are larger than {limit}");
                return Err(Condition::TooLarge.because(reason));
            } else if byte == b'=' {
                let name = percent_decode(&self.fields[self.field_start..]);
                self.is_in_message = name.eq(MESSAGE_FIELD.bytes());
            } else if byte == b'&' {
                self.field_start = self.fields.len() + 1;
            }
            self.fields.push(byte);
            rest = after;
        }
        Ok(message.into())
    }

    /// Decodes a part of the message's value. A browser sends each line break as CR LF, which
    /// becomes LF.
    fn decode(&mut self, value: &[u8], message: &mut Vec<u8>) {
        self.undecoded.extend(value.iter().map(|byte| if *byte == b'+' { b' ' } else { *byte }));
        let escape = self.undecoded.iter().rev().take(2).position(|byte| *byte == b'%');
        let incomplete = escape.filter(|_| self.is_in_message).map_or(0, |index| index + 1);
        let complete = self.undecoded.len() - incomplete;
        for byte in percent_decode(&self.undecoded[..complete]) {
            if !(self.is_after_return && byte == b'\n') {
                message.push(if byte == b'\r' { b'\n' } else { byte });
            }
            self.is_after_return = byte == b'\r';
        }
        self.undecoded.drain(..complete);
    }
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_body_is_the_same_however_the_form_is_cut(body in "[a%&=+ é\n]*", size in 1..12usize) {
            let typed = body.replace('\n', "\r\n");
            let value = utf8_percent_encode(&typed, NON_ALPHANUMERIC).to_string();
            let form = format!("to=body=&body={}&body-type=text&", value.replace("%20", "+"));
            let (mut splitter, mut message) = (FormSplitter::default(), Vec::new());
            for chunk in form.as_bytes().chunks(size) {
                message.extend(splitter.split(chunk, 100).unwrap());
            }
            prop_assert_eq!(message, body.as_bytes());
            prop_assert_eq!(splitter.fields, b"to=body=&body=&body-type=text&");
        }
    }
}
