//! Grainery's virtual actor runtime. Use it through the `grainery` crate.
//!
//! A grain always exists. Its first call activates it on some silo, it serves one turn at a time,
//! and it is deactivated when idle.
//!
//! ```
//! # extern crate grainery_runtime as grainery;
//! use std::sync::Arc;
//! use grainery::{Grain, Persistent, Result, Silo, storage::Memory};
//!
//! #[derive(Grain)]
//! #[grain(name = "counter", key = String)]
//! struct Counter {
//!     count: Persistent<u64>,
//! }
//!
//! #[grainery::methods]
//! impl Counter {
//!     pub async fn add(&mut self, n: u64) -> Result<u64> {
//!         self.count.update(|count| *count += n).await?;
//!         Ok(*self.count)
//!     }
//! }
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
//! let silo = Silo::builder().storage(Arc::new(Memory::default())).grain::<Counter>().start().await?;
//! let visits = silo.grain::<Counter>("visits");
//! visits.add(5).await?;
//! visits.deactivate().await?;
//! assert_eq!(visits.add(1).await?, 6);
//! # Ok(())
//! # }
//! ```

mod activation;
mod builder;
mod call;
mod client;
mod cluster;
mod context;
mod error;
mod grain;
mod key;
mod metrics;
mod node;
pub mod observe;
mod options;
mod reminder;
mod silo;
mod state;
pub mod storage;
mod stream;
mod sync;
mod tasks;
mod time;
mod timer;
pub mod transport;

pub use builder::{DEFAULT_PROVIDER, SiloBuilder, StartError};
pub use call::{Call, Deferred, Filter, GrainRef, Handler, Next, Promise, Reply, RequestContext};
pub use client::Client;
pub use cluster::{Candidate, Placement, PlacementStrategy};
pub use context::Context;
pub use error::{Error, Fault, GrainError, Never, Result};
pub use grain::{Access, DeactivationReason, Grain, Message, Method, Methods, Turn};
pub use grainery_macros::{Grain, methods};
pub use key::{GrainId, IntoKey, Key, MAX_GRAIN_KEY_BYTES};
pub use metrics::Metrics;
pub use options::{GrainOptions, SiloOptions};
pub use reminder::Tick;
pub use silo::{Ending, Silo};
pub use state::{OldState, Persistent, StateOptions};
pub use stream::{StreamHandle, Streaming};
pub use time::{Clock, Schedule};
pub use timer::{Timer, TimerFn};
