//! Handles the frames that hold a message.

use bytes::Bytes;
use ferrymq_jms::{Context, Refusal};

use super::{Session, not_open};
use crate::codec::{
    CommandHeader, DecodeError, Frame, ProducerId, Structure, TransactionId, WireDestination,
    WireMessage, decode,
};
use crate::connection::failure::Failure;
use crate::connection::producers::SendMode;
use crate::connection::replies::{Answer, Awaited, Replies};
use crate::connection::transactions::Part;

/// The first fields of a message, which are all that its refusal needs.
type Start<'a> = (
    (u8, CommandHeader),
    Option<ProducerId<'a>>,
    Option<WireDestination<'a>>,
    Option<TransactionId<'a>>,
);

impl Session {
    /// Sends a message, or refuses it. An error closes the connection.
    #[inline]
    pub(in crate::connection) fn send(
        &mut self,
        context: &mut Context<'_>,
        replies: &mut Replies,
        header: CommandHeader,
        frame: &Frame,
    ) -> Result<(), Refusal> {
        let (start, size, failure) = match frame {
            Frame::Refused { head, size, refusal } => (head, *size, refusal.clone().into()),
            Frame::Whole(encoded) => match WireMessage::parse_all(encoded, self.version) {
                Err(error) => (encoded, encoded.len(), Refusal::from(error).into()),
                Ok(message) => {
                    let parts = [message.content, message.tail.properties];
                    let size = parts.into_iter().flatten().map(<[u8]>::len).sum();
                    match self.send_decoded(context, replies, encoded, &message, size) {
                        Ok(answer) => return replies.answer(context, header, Ok(answer)),
                        Err(failure) => (encoded, size, failure),
                    }
                }
            },
        };
        self.refuse_send(context, replies, start, size, &failure)
    }

    #[inline(always)]
    fn send_decoded(
        &mut self,
        context: &mut Context<'_>,
        replies: &Replies,
        encoded: &Bytes,
        message: &WireMessage<'_>,
        size: usize,
    ) -> Result<Answer, Failure> {
        let (head, is_synchronous) = (&message.head, message.header.response_required);
        let mode = match &head.transaction_id {
            _ if !self.is_open => return Err(not_open()),
            Some(id) => match self.transactions.find(id)? {
                Part::Of(id) => Some(SendMode::Transacted(id)),
                Part::Dropped => None,
            },
            None if self.is_fault_tolerant && (head.persistent || is_synchronous) => {
                Some(SendMode::Repeatable(replies.unanswered()))
            }
            None => Some(SendMode::Plain),
        };
        let request = match mode {
            Some(mode) => self.producers.send(context, encoded, message, mode)?,
            None => context.broker.barrier(),
        };
        let window = self.producers.window(head.producer_id, size).filter(|_| !is_synchronous);
        Ok(Answer::After(request, window.unwrap_or(Awaited::Command)))
    }

    /// Refuses a message of `size` bytes, makes its transaction fail, and frees its producer's window.
    #[cold]
    fn refuse_send(
        &mut self,
        context: &mut Context<'_>,
        replies: &mut Replies,
        frame: &[u8],
        size: usize,
        failure: &Failure,
    ) -> Result<(), Refusal> {
        let start: Start<'_> = decode(frame).map_err(DecodeError::from)?.1;
        let ((_, header), producer, _, transaction) = start;
        if let Some(Ok(Part::Of(id))) = transaction.map(|id| self.transactions.find(&id)) {
            context.broker.fail(id, &failure.refusal);
        }
        if let (Some(window), false) =
            (self.producers.window(producer, size), header.response_required)
        {
            self.free_window(context, replies, window);
        }
        replies.fail(context.output, header, failure);
        Ok(())
    }
}
