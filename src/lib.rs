//! Virtual actors for Rust.

extern crate self as grainery;

#[cfg(any(feature = "postgres", feature = "tcp"))]
mod crypto;
#[cfg(feature = "postgres")]
pub mod postgres;
#[cfg(feature = "tcp")]
pub mod tcp;

pub use grainery_runtime::*;
#[cfg(feature = "sim")]
pub use grainery_sim as sim;
#[cfg(feature = "tree")]
pub use {grainery_replication as replication, grainery_tree as tree};
