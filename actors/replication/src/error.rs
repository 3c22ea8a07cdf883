//! Why replication failed, in terms that cross the wire and show in a status.

use std::{error::Error as StdError, io, panic::AssertUnwindSafe};

use futures::FutureExt;
use grainery_runtime::{Error, Fault, GrainError, storage::StorageError};
use grainery_tree::{Mode, TreeError, model::FormatError};
use serde::{Deserialize, Serialize};

use crate::Refusal;

/// The result of anything in this crate.
pub type Result<T, E = ReplicationError> = std::result::Result<T, E>;

/// A failed push, export, bootstrap or operator's request.
#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ReplicationError {
    /// An argument or option is missing or out of range.
    #[error("{0}")]
    Invalid(String),
    /// The silo was built without [`Replication`](crate::Replication).
    #[error("replication is not set up on this site")]
    NotSetUp,
    /// The tree is local to that site, or unknown there.
    #[error("site `{site}` does not replicate the tree `{tree}`; enrol it on both sites")]
    NotEnrolled {
        /// The site that refused.
        site: String,
        /// The tree that was asked for.
        tree: String,
    },
    /// One site does not list the other.
    #[error("site `{site}` has no peer `{peer}`; list each site as a peer of the other")]
    UnknownPeer {
        /// The site that refused.
        site: String,
        /// The name that it does not know.
        peer: String,
    },
    /// Two running sites have the same id.
    #[error("two sites have the id `{0}`; give each site an id of its own")]
    DuplicateSite(String),
    /// A peer's address leads to another site.
    #[error("the address given for site `{expected}` leads to site `{found}`")]
    WrongSite {
        /// The site that was called.
        expected: String,
        /// The site that answered.
        found: String,
    },
    /// The sites would merge the tree differently.
    #[error(
        "the tree's merge mode is {sender} at the sender but {receiver} at the receiver; \
         give it one mode on every site"
    )]
    ModeMismatch {
        /// The mode where the data comes from.
        sender: Mode,
        /// The mode where it was going.
        receiver: Mode,
    },
    /// The peer did not accept this site's credentials. The text never holds a secret.
    #[error("the peer refused this site's secret: {0}")]
    Unauthenticated(String),
    /// A bootstrap of the tree is already running.
    #[error("the tree is already being bootstrapped from site `{0}`; wait for that to end")]
    Conflict(String),
    /// The peer answered, but did not take the push.
    #[error("{0}")]
    Refused(Refusal),
    /// The peer, a grain or storage could not be reached, or is busy.
    #[error("unavailable: {0}")]
    Unavailable(String),
    /// No answer came in time.
    #[error("no answer came in time")]
    Timeout,
    /// The caller gave up.
    #[error("the call was cancelled")]
    Cancelled,
    /// The log's admission gate stayed shut for longer than its wait budget.
    #[error("the receiver's log is saturated")]
    Saturated,
    /// The export has expired or been voided, so its receiver must start over.
    #[error("the export has expired or was voided")]
    ExportGone,
    /// A snapshot stream ended without its trailer.
    #[error("the snapshot stream ended early")]
    Incomplete,
    /// A message or row is damaged, or of a newer format.
    #[error("malformed data: {0}")]
    Malformed(String),
    /// Anything else.
    #[error("{0}")]
    Other(String),
}

impl GrainError for ReplicationError {}

impl ReplicationError {
    /// Whether trying again may help. This is the default [`FaultClassifier`](crate::FaultClassifier).
    pub fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::Unavailable(_)
                | Self::Timeout
                | Self::Saturated
                | Self::ExportGone
                | Self::Incomplete
        )
    }

    /// Converts a transport's own error. It is transient if it is, or wraps, an I/O error or a
    /// timeout.
    pub fn from_transport(error: &(dyn StdError + 'static)) -> Self {
        for cause in std::iter::successors(Some(error), |&cause| cause.source()) {
            if let Some(ours) = cause.downcast_ref::<Self>() {
                return ours.clone();
            } else if cause.is::<tokio::time::error::Elapsed>() {
                return Self::Timeout;
            } else if cause.is::<io::Error>() {
                return Self::Unavailable(cause.to_string());
            }
        }
        Self::Other(error.to_string())
    }
}

/// Turns a panic in the host's transport, provider or applier into an error that status can show.
pub(crate) async fn contained<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let panicked = || ReplicationError::Other("a transport, provider or applier panicked".into());
    AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(|_| Err(panicked()))
}

impl From<tokio::time::error::Elapsed> for ReplicationError {
    fn from(_: tokio::time::error::Elapsed) -> Self {
        Self::Timeout
    }
}

impl From<Fault> for ReplicationError {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Timeout => Self::Timeout,
            Fault::Activation(cause) => (*cause).into(),
            Fault::Storage(StorageError::Corrupt(_) | StorageError::NewerFormat { .. })
            | Fault::Codec(_) => Self::Malformed(fault.to_string()),
            Fault::Panicked(_) | Fault::Cycle(_) | Fault::UnknownMethod(_) => {
                Self::Other(fault.to_string())
            }
            _ => Self::Unavailable(fault.to_string()),
        }
    }
}

impl<E: Into<ReplicationError>> From<Error<E>> for ReplicationError {
    fn from(error: Error<E>) -> Self {
        match error {
            Error::NotRun(fault) | Error::MaybeRan(fault) => fault.into(),
            Error::Grain(error) => error.into(),
        }
    }
}

impl From<grainery_runtime::Never> for ReplicationError {
    fn from(never: grainery_runtime::Never) -> Self {
        match never {}
    }
}

impl From<TreeError> for ReplicationError {
    fn from(error: TreeError) -> Self {
        match error {
            TreeError::Unavailable(fault) | TreeError::MaybeWritten(fault) => fault.into(),
            TreeError::Saturated => Self::Saturated,
            TreeError::ExportGone => Self::ExportGone,
            TreeError::Incomplete => Self::Incomplete,
            TreeError::Invalid(why) => Self::Invalid(why),
            TreeError::Format(error) => error.into(),
            TreeError::Bootstrapping | TreeError::OutOfOrder => {
                Self::Unavailable(error.to_string())
            }
            _ if error.is_transient() => Self::Unavailable(error.to_string()),
            _ => Self::Other(error.to_string()),
        }
    }
}

impl From<FormatError> for ReplicationError {
    fn from(error: FormatError) -> Self {
        Self::Malformed(error.to_string())
    }
}
