//! What a tree's operations can fail with.

use std::time::Duration;

use grainery::{Error, Fault, GrainError, storage::StorageError};
use grainery_model::{FormatError, Mode};
use serde::{Deserialize, Serialize};

/// The result of an operation on a tree.
pub type Result<T, E = TreeError> = std::result::Result<T, E>;

/// Why an operation on a tree failed. A failed write changed nothing, unless the error is
/// [`MaybeWritten`](Self::MaybeWritten) or the write was a batch that is not atomic.
#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum TreeError {
    /// The request or the set-up makes no sense.
    #[error("{0}")]
    Invalid(String),
    /// Something is over one of the [`limits`](crate::limits).
    #[error("{what} is {size}, which is over the limit of {limit}")]
    TooLarge {
        /// What was measured.
        what: String,
        /// Its size.
        size: u64,
        /// The most that is allowed.
        limit: u64,
    },
    /// The operation or the data is for another kind of tree.
    #[error("this needs a tree in {expected} mode, but the tree is in {found} mode")]
    WrongMode {
        /// The mode that was needed.
        expected: Mode,
        /// The tree's mode.
        found: Mode,
    },
    /// The increment would take a counter outside 64 bits.
    #[error("the counter would overflow")]
    Overflow,
    /// A typed value could not be encoded or decoded.
    #[error("a value could not be encoded or decoded: {0}")]
    Codec(String),
    /// Reading a backup failed.
    #[error("the backup could not be read: {0}")]
    Io(String),
    /// The site has yet to finish its first bootstrap, so it cannot tell what the tree holds.
    #[error("the tree is bootstrapping from another site; try again when it has finished")]
    Bootstrapping,
    /// The log could not take the write within its wait budget.
    #[error("the tree's log is saturated; write more slowly or use faster storage")]
    Saturated,
    /// A handoff or a restore is under way, or a repair is ahead of this site.
    #[error("the tree is busy with a bootstrap, repair or restore; try again shortly")]
    Busy,
    /// The tree's grains or its storage could not be reached.
    #[error("the tree is unavailable: {0}")]
    Unavailable(Fault),
    /// The write was sent but its fate is unknown. Read to find out.
    #[error("the write may or may not have been made: {0}")]
    MaybeWritten(Fault),
    /// The transaction was aborted, and none of its writes will be seen.
    #[error("the transaction was aborted")]
    Aborted,
    /// A scan was left idle too long, or lost its silo after the log had moved on.
    #[error("the snapshot has expired; start again")]
    SnapshotExpired,
    /// The export has lapsed, was closed, or is not the one that is staged.
    #[error("the export is gone; open a new one")]
    ExportGone,
    /// An export or a backup ends before its trailer.
    #[error("the export or backup is incomplete: it ends before its trailer")]
    Incomplete,
    /// A chunk does not follow the last one staged.
    #[error("the chunk does not follow the last one; resume from the staged cursor")]
    OutOfOrder,
    /// The source's clock is further ahead than `max_clock_drift` allows.
    #[error("the source's clock is {by:?} ahead; put it right, or raise max_clock_drift")]
    ClockAhead {
        /// How far.
        by: Duration,
    },
    /// Stored or received bytes are damaged, or too new.
    #[error(transparent)]
    Format(#[from] FormatError),
    /// Passes between grains only: the name stands for another tree.
    #[doc(hidden)]
    #[error("the tree's alias is being changed")]
    Aliased,
}

impl GrainError for TreeError {}

impl TreeError {
    /// Whether the same request may well succeed later.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Unavailable(fault) | Self::MaybeWritten(fault) => passes(fault),
            Self::Bootstrapping | Self::Saturated | Self::Busy => true,
            Self::SnapshotExpired | Self::Aliased => true,
            _ => false,
        }
    }

    /// The failure of a call that must not be made twice.
    pub(crate) fn of_write(error: Error<Self>) -> Self {
        match error {
            Error::MaybeRan(fault) => Self::MaybeWritten(fault),
            other => other.into(),
        }
    }
}

fn passes(fault: &Fault) -> bool {
    use StorageError::{Conflict, Fenced, Full, Unavailable};
    match fault {
        Fault::Timeout | Fault::Overloaded | Fault::Unreachable | Fault::Aborted => true,
        Fault::Storage(error) => matches!(error, Conflict(_) | Fenced | Full | Unavailable(_)),
        Fault::Activation(cause) => passes(cause),
        _ => false,
    }
}

/// The failure of a call that is safe to make again.
impl From<Error<Self>> for TreeError {
    fn from(error: Error<Self>) -> Self {
        match error {
            Error::NotRun(fault) | Error::MaybeRan(fault) => Self::Unavailable(fault),
            Error::Grain(error) => error,
        }
    }
}

impl From<Error> for TreeError {
    fn from(error: Error) -> Self {
        Error::<Self>::from(error).into()
    }
}

impl From<StorageError> for TreeError {
    fn from(error: StorageError) -> Self {
        match error {
            StorageError::Corrupt(why) => {
                FormatError::Damaged { what: "storage".into(), why }.into()
            }
            other => Self::Unavailable(other.into()),
        }
    }
}
