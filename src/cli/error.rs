//! Why a command could not do its work.

use std::io;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Names the cause and, where there is one, the remedy.
    #[error("{0}")]
    #[expect(dead_code)]
    Explained(String),
    #[error("cannot write to standard output: {0}")]
    Output(io::Error),
}
