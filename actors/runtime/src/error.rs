//! What a call can fail with, and whether it is safe to send again.

use std::fmt;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{GrainId, observe::Outcome, storage::StorageError};

/// The result of a grain call, or of a grain's method. `E` is the grain's own error type.
pub type Result<T, E = Never> = std::result::Result<T, Error<E>>;

/// A failed call.
///
/// When a method passes on another call's failure with `?`, its own caller gets
/// [`MaybeRan`](Self::MaybeRan), because the method itself did run.
#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
pub enum Error<E = Never> {
    /// The method did not run and never will. Sending the call again is safe.
    #[error("the call did not run: {0}")]
    NotRun(Fault),
    /// The method may have run, wholly or in part, or may still be running.
    #[error("the call may have run: {0}")]
    MaybeRan(Fault),
    /// The method ran and returned its own error.
    #[error("{0}")]
    Grain(E),
}

/// Marks a type as a grain's own error, so that `?` converts it to [`Error::Grain`].
///
/// ```
/// # extern crate grainery_runtime as grainery;
/// #[derive(Debug, thiserror::Error, serde::Serialize, serde::Deserialize)]
/// #[error("not enough money")]
/// struct Overdrawn;
///
/// impl grainery::GrainError for Overdrawn {}
///
/// fn withdraw(balance: u64, amount: u64) -> grainery::Result<u64, Overdrawn> {
///     Ok(balance.checked_sub(amount).ok_or(Overdrawn)?)
/// }
/// assert!(matches!(withdraw(1, 2), Err(grainery::Error::Grain(Overdrawn))));
/// ```
pub trait GrainError: std::error::Error + Serialize + DeserializeOwned + Send + 'static {}

/// The error type of a method that has no errors of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Never {}

impl fmt::Display for Never {
    fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {}
    }
}

/// What went wrong, when it is not the grain's own error.
#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Fault {
    /// No answer came in time.
    #[error("it timed out")]
    Timeout,
    /// A queue is full.
    #[error("too many calls are waiting")]
    Overloaded,
    /// The callee is waiting for this very call. The list starts and ends with it.
    #[error("it would wait for itself: {}", arrows(.0))]
    Cycle(Vec<GrainId>),
    /// The grain's code panicked, and its activation was discarded.
    #[error("the grain panicked: {0}")]
    Panicked(String),
    /// Loading the grain's state or running its activation hook failed.
    #[error("the grain could not be activated: {0}")]
    Activation(Box<Fault>),
    /// Storage failed.
    #[error(transparent)]
    Storage(#[from] StorageError),
    /// The silo that had the call died or could not be reached.
    #[error("its silo is gone or out of reach")]
    Unreachable,
    /// The caller's own silo or client has stopped.
    #[error("this node has stopped")]
    Stopped,
    /// The activation ended, or a stream expired, before the work was done.
    #[error("it was aborted before it finished")]
    Aborted,
    /// No running silo has registered this grain type.
    #[error("no silo hosts the grain type `{0}`")]
    UnknownGrain(String),
    /// The grain's silo runs a version of it without this method or reminder.
    #[error("the grain has no method `{0}` on the silo that hosts it")]
    UnknownMethod(String),
    /// Arguments, a reply or state could not be encoded or decoded.
    #[error("a value could not be encoded or decoded: {0}")]
    Codec(String),
    /// Anything else, as given to [`Error::failed`].
    #[error("{0}")]
    Failed(String),
}

fn arrows(grains: &[GrainId]) -> String {
    grains.iter().map(GrainId::to_string).collect::<Vec<_>>().join(" -> ")
}

impl Fault {
    pub(crate) fn codec(cause: impl fmt::Display) -> Self {
        Self::Codec(cause.to_string())
    }
}

impl<E> Error<E> {
    /// A failure that needs no type of its own.
    pub fn failed(cause: impl fmt::Display) -> Self {
        Self::MaybeRan(Fault::Failed(cause.to_string()))
    }

    /// The fault, unless this is the grain's own error.
    pub fn fault(&self) -> Option<&Fault> {
        match self {
            Self::NotRun(fault) | Self::MaybeRan(fault) => Some(fault),
            Self::Grain(_) => None,
        }
    }

    /// Converts the grain's own error, leaving faults as they are.
    pub fn map_grain<F>(self, convert: impl FnOnce(E) -> F) -> Error<F> {
        match self {
            Self::NotRun(fault) => Error::NotRun(fault),
            Self::MaybeRan(fault) => Error::MaybeRan(fault),
            Self::Grain(error) => Error::Grain(convert(error)),
        }
    }

    /// What a method's failure means to its caller, for whom the method did run.
    pub(crate) fn after_running(self) -> Self {
        match self {
            Self::NotRun(fault) => Self::MaybeRan(fault),
            other => other,
        }
    }
}

impl Error {
    pub(crate) fn widen<E>(self) -> Error<E> {
        self.map_grain(|never| match never {})
    }

    pub(crate) fn into_fault(self) -> Fault {
        match self {
            Self::NotRun(fault) | Self::MaybeRan(fault) => fault,
        }
    }
}

impl Outcome {
    pub(crate) fn of<T, E>(result: &Result<T, E>) -> Self {
        result.as_ref().map_or_else(Self::of_error, |_| Self::Ok)
    }

    pub(crate) fn of_error<E>(error: &Error<E>) -> Self {
        match error {
            Error::Grain(_) => Self::GrainError,
            Error::NotRun(fault) => Self::NotRun(fault.clone()),
            Error::MaybeRan(fault) => Self::MaybeRan(fault.clone()),
        }
    }
}

impl<E: GrainError> From<E> for Error<E> {
    fn from(error: E) -> Self {
        Self::Grain(error)
    }
}

impl<E: GrainError> From<Error> for Error<E> {
    fn from(error: Error) -> Self {
        error.widen()
    }
}

impl<E> From<StorageError> for Error<E> {
    fn from(error: StorageError) -> Self {
        Self::MaybeRan(error.into())
    }
}
