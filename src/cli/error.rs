//! Why a command could not do its work.

use std::{fmt::Display, io, path::Path};

use grainery::{
    StartError,
    grpc::{ClientError, SetupError},
    replication::ReplicationError,
    storage::StorageError,
    tree::TreeError,
};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Names the cause and, where there is one, the remedy.
    #[error("{0}")]
    Explained(String),
    #[error("cannot write to standard output: {0}")]
    Output(io::Error),
    #[error("interrupted")]
    Interrupted,
    #[error(transparent)]
    Client(#[from] ClientError),
    #[error(transparent)]
    Setup(#[from] SetupError),
    #[error(transparent)]
    Start(#[from] StartError),
    #[error(transparent)]
    Storage(#[from] StorageError),
    #[error(transparent)]
    Tree(#[from] TreeError),
    #[error(transparent)]
    Replication(#[from] ReplicationError),
}

/// Returns an [`Error::Explained`], formatted as by `format!`.
macro_rules! fail {
    ($($message:tt)+) => {
        return Err($crate::cli::error::Error::Explained(format!($($message)+)))
    };
}
pub(super) use fail;

/// Says what was being attempted when an error came.
pub trait Attempt<T>: Sized {
    /// Gives "cannot `action`: cause".
    fn cannot(self, action: impl Display) -> Result<T>;

    fn reading(self, path: &Path) -> Result<T> {
        self.cannot(format_args!("read {}", path.display()))
    }

    fn writing(self, path: &Path) -> Result<T> {
        self.cannot(format_args!("write {}", path.display()))
    }
}

impl<T, E: Display> Attempt<T> for Result<T, E> {
    fn cannot(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| Error::Explained(format!("cannot {action}: {cause}")))
    }
}
