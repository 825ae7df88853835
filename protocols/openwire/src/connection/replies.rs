//! Answers commands, at once or when the router has confirmed them.

use std::collections::VecDeque;

use ferrymq_jms::heap::{Buffer, HeapSize};
use ferrymq_jms::{BranchStep, Context, Output, Refusal, RequestId};
use tracing::warn;

use super::failure::{Failure, Package};
use crate::codec::command::{ConnectionError, ExceptionResponse, IntegerResponse, Response};
use crate::codec::{Command, CommandHeader, Version};

/// The votes of a prepared XA branch.
pub(super) const XA_OK: i32 = 0;
const XA_RDONLY: i32 = 3;

/// How a command that has been accepted is answered.
pub(super) enum Answer {
    Now,
    /// The answer waits until all earlier commands have taken effect and are on disk.
    AfterBarrier,
    /// The answer waits for this request.
    After(RequestId, Awaited),
    /// The command has prepared an empty XA branch, which has thereby ended.
    ReadOnly,
}

/// What a request is, as far as its answer depends on that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Awaited {
    Command,
    /// The commit of a local transaction.
    Commit(ferrymq_jms::TransactionId),
    Branch(BranchStep),
    /// A barrier, after which the prepared branches are listed.
    Recover,
    /// An asynchronous send that takes `size` bytes of its producer's window.
    Window {
        session: i64,
        producer: i64,
        size: i32,
    },
}

/// A command whose answer waits for the router.
#[derive(Clone, Copy)]
pub(super) struct Pending {
    request: RequestId,
    pub(super) header: CommandHeader,
    pub(super) awaited: Awaited,
}

pub(super) struct Replies {
    version: Version,
    package: Package,
    pending: VecDeque<Pending>,
    /// How many failures have been reported without a response.
    reported: u64,
}

impl Default for Replies {
    fn default() -> Self {
        Self::new(Version::MIN, Package::default())
    }
}

impl HeapSize for Replies {
    fn heap_size(&self) -> usize {
        self.pending.buffer_size()
    }
}

impl Replies {
    pub(super) fn new(version: Version, package: Package) -> Self {
        Self { version, package, pending: VecDeque::new(), reported: 0 }
    }

    #[inline]
    pub(super) fn version(&self) -> Version {
        self.version
    }

    /// Returns how many commands wait for the router.
    #[inline]
    pub(super) fn unanswered(&self) -> usize {
        self.pending.len()
    }

    pub(super) fn last_awaited(&self) -> Option<RequestId> {
        self.pending.back().map(|pending| pending.request)
    }

    /// Appends a command to the output.
    #[inline]
    pub(super) fn write<'a>(&self, output: &mut Output, command: &impl Command<'a>) {
        command.write_frame(CommandHeader::default(), self.version, output.frames());
    }

    /// Answers a command, if its client wants that or it has failed. Returns a fatal failure.
    #[inline]
    pub(super) fn answer(
        &mut self,
        context: &mut Context<'_>,
        header: CommandHeader,
        result: Result<Answer, Failure>,
    ) -> Result<(), Refusal> {
        let (request, awaited) = match result {
            Ok(Answer::After(request, awaited))
                if header.response_required || awaited != Awaited::Command =>
            {
                (request, awaited)
            }
            Ok(Answer::AfterBarrier) if header.response_required => {
                (context.broker.barrier(), Awaited::Command)
            }
            Ok(Answer::ReadOnly) => {
                self.vote(context.output, header, XA_RDONLY);
                return Ok(());
            }
            Ok(_) => {
                self.respond(context.output, header);
                return Ok(());
            }
            Err(failure) => {
                if header.response_required || !failure.is_fatal {
                    self.fail(context.output, header, &failure);
                }
                return if failure.is_fatal { Err(failure.refusal) } else { Ok(()) };
            }
        };
        self.pending.push_back(Pending { request, header, awaited });
        Ok(())
    }

    /// Removes the oldest pending command, if `request` covers it.
    #[inline]
    pub(super) fn pop_through(&mut self, request: RequestId) -> Option<Pending> {
        let pending = self.pending.pop_front_if(|pending| pending.request <= request);
        if pending.is_none() {
            self.pending.trim();
        }
        pending
    }

    /// Removes the pending command of a refused request, if it has one. All earlier requests have been
    /// confirmed.
    pub(super) fn pop_refused(&mut self, request: RequestId) -> Option<Pending> {
        self.pending.pop_front_if(|pending| pending.request == request)
    }

    #[inline]
    pub(super) fn respond(&self, output: &mut Output, header: CommandHeader) {
        if header.response_required {
            self.write(output, &Response { correlation_id: header.id });
        }
    }

    pub(super) fn vote(&self, output: &mut Output, header: CommandHeader, result: i32) {
        if header.response_required {
            self.write(output, &IntegerResponse { correlation_id: header.id, result });
        }
    }

    /// Tells the client that a command has failed.
    #[cold]
    pub(super) fn fail(&mut self, output: &mut Output, header: CommandHeader, failure: &Failure) {
        if header.response_required {
            let exception = failure.exception(self.package);
            return self.write(output, &ExceptionResponse { correlation_id: header.id, exception });
        }
        // A program without an exception listener never learns of this failure.
        self.reported += 1;
        if self.reported.is_power_of_two() {
            warn!(count = self.reported, "refused an asynchronous command: {}", failure.refusal);
        }
        self.report(output, failure.refusal.clone());
    }

    /// Sends a refusal to the program's exception listener.
    #[cold]
    pub(super) fn report(&self, output: &mut Output, refusal: Refusal) {
        let failure = Failure::from(refusal);
        let exception = Some(failure.exception(self.package));
        self.write(output, &ConnectionError { exception, connection_id: None });
    }
}
