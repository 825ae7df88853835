//! Maps a refusal to the Java exception that a client throws for it.

use ferrymq_jms::{BranchStep, Condition, Refusal};

use crate::codec::{DecodeError, Exception};

/// The number of bytes of a reason that are sent. An XA error code must still fit after them.
const MAX_REASON: usize = 8 << 10;

// The error codes of `javax.transaction.xa.XAException`.
const XA_HEURRB: i32 = 6;
const XA_HEURCOM: i32 = 7;
const XA_RBROLLBACK: i32 = 100;
const XAER_NOTA: i32 = -4;
const XAER_INVAL: i32 = -5;
const XAER_PROTO: i32 = -6;
const XAER_RMFAIL: i32 = -7;

/// A refused command.
#[derive(Debug)]
pub(super) struct Failure {
    pub(super) refusal: Refusal,
    pub(super) class: Class,
    /// Whether the connection closes.
    pub(super) is_fatal: bool,
}

/// What was refused. Together with the condition, this selects the exception.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    General,
    Login,
    Destination,
    Selector,
    /// An XA command, with the step that it asked for if it would end or prepare a branch.
    Xa(Option<BranchStep>),
}

/// The Java package in which a client has the JMS exceptions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Package {
    #[default]
    Javax,
    Jakarta,
}

impl Package {
    /// Returns the package of the client that has this version.
    pub(super) fn of_client(version: Option<&str>) -> Self {
        let major = version.and_then(|version| version.split('.').next()?.parse::<u32>().ok());
        if major >= Some(6) { Self::Jakarta } else { Self::Javax }
    }
}

impl Failure {
    pub(super) fn fatal(refusal: Refusal) -> Self {
        Self { is_fatal: true, ..refusal.into() }
    }

    pub(super) fn with_class(self, class: Class) -> Self {
        Self { class, ..self }
    }

    /// Returns the exception. The client constructs its class, so the name never comes from a peer.
    pub(super) fn exception(&self, package: Package) -> Exception<'_> {
        let Refusal { condition, reason } = &self.refusal;
        let reason = &reason[..reason.floor_char_boundary(MAX_REASON)];
        let jms_class = match (self.class, condition) {
            // The client closes its socket after this exception, and does not fail over.
            (Class::Login, _) => {
                let class = "java.lang.SecurityException".into();
                return Exception { class, message: Some(reason.into()) };
            }
            (Class::Xa(step), _) => {
                // The error code does not travel with the exception, so the client parses its text.
                let message = format!("{reason}. xaErrorCode:{}", xa_error_code(*condition, step));
                let class = "javax.transaction.xa.XAException".into();
                return Exception { class, message: Some(message.into()) };
            }
            (_, Condition::Forbidden) => "JMSSecurityException",
            (Class::Selector, _) => "InvalidSelectorException",
            (Class::Destination, _) | (_, Condition::NotFound | Condition::Gone) => {
                "InvalidDestinationException"
            }
            (_, Condition::LimitExceeded) => "ResourceAllocationException",
            (_, Condition::ClientIdInUse) => "InvalidClientIDException",
            (_, Condition::RolledBack | Condition::UnknownTransaction) => {
                "TransactionRolledBackException"
            }
            _ => "JMSException",
        };
        let package = if package == Package::Jakarta { "jakarta" } else { "javax" };
        Exception {
            class: format!("{package}.jms.{jms_class}").into(),
            message: Some(reason.into()),
        }
    }
}

impl Class {
    /// Makes a refusal a failure of this class.
    pub(super) fn of(self, refusal: Refusal) -> Failure {
        Failure { refusal, class: self, is_fatal: false }
    }
}

fn xa_error_code(condition: Condition, step: Option<BranchStep>) -> i32 {
    match condition {
        Condition::UnknownTransaction => XAER_NOTA,
        Condition::RolledBack => XA_RBROLLBACK,
        Condition::Heuristic if step == Some(BranchStep::Rollback) => XA_HEURCOM,
        Condition::Heuristic => XA_HEURRB,
        Condition::Malformed => XAER_PROTO,
        Condition::Invalid => XAER_INVAL,
        // The branch is unchanged, and the transaction manager tries again when it recovers.
        _ => XAER_RMFAIL,
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Class::General.of(refusal)
    }
}

/// A command that cannot be decoded may have been an acknowledgement or a part of a transaction, so
/// nothing after it may take effect.
impl From<DecodeError> for Failure {
    fn from(error: DecodeError) -> Self {
        Self::fatal(error.into())
    }
}
