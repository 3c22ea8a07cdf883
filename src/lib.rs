//! Virtual actors for Rust, with a test cluster that replays any failure from a seed, and sorted,
//! replicated trees built on them.
//!
//! ```
//! use std::sync::Arc;
//! use grainery::{Grain, Persistent, Result, Silo, storage::Memory};
//!
//! #[derive(Grain)]
//! #[grain(name = "greeter", key = String)]
//! struct Greeter {
//!     greetings: Persistent<u32>,
//! }
//!
//! #[grainery::methods]
//! impl Greeter {
//!     pub async fn greet(&mut self, name: String) -> Result<String> {
//!         self.greetings.update(|greetings| *greetings += 1).await?;
//!         Ok(format!("Hello, {name}. You are number {}.", *self.greetings))
//!     }
//! }
//!
//! # #[tokio::main]
//! # async fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
//! let silo = Silo::builder().storage(Arc::new(Memory::default())).grain::<Greeter>().start().await?;
//! let greeting = silo.grain::<Greeter>("door").greet("world".into()).await?;
//! assert_eq!(greeting, "Hello, world. You are number 1.");
//! # Ok(())
//! # }
//! ```
//!
//! | To | Start at | Feature |
//! |---|---|---|
//! | Declare a grain | [`macro@Grain`], [`methods`], [`Context`] | |
//! | Run grains | [`Silo`], [`storage`] | |
//! | Test them | [`sim`] | `sim` |
//! | Run several processes | [`tcp`], [`postgres`] | `tcp`, `postgres` |
//! | Keep sorted data, on several sites | [`tree`], [`replication`] | `tree` |

extern crate self as grainery;

#[cfg(any(feature = "postgres", feature = "tcp"))]
mod crypto;
#[cfg(feature = "grpc")]
pub mod grpc;
#[cfg(doctest)]
mod manual;
#[cfg(feature = "postgres")]
pub mod postgres;
#[cfg(feature = "tcp")]
pub mod tcp;

pub use grainery_runtime::*;
#[cfg(feature = "sim")]
pub use grainery_sim as sim;
#[cfg(feature = "tree")]
pub use {grainery_replication as replication, grainery_tree as tree};
