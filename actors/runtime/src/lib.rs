//! Grainery's virtual actor runtime.

mod error;
mod key;
pub mod observe;
pub mod storage;
pub mod transport;

pub use error::{Error, Fault, GrainError, Never, Result};
pub use key::{GrainId, IntoKey, Key, MAX_GRAIN_KEY_BYTES};

/// Why an activation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeactivationReason {
    /// It was not called for its idle time.
    Idle,
}
