//! Sorted, durable trees made of grains. Use them through `grainery::tree`.
//!
//! ```
//! # use grainery_runtime::{Silo, storage::Memory};
//! # use grainery_tree::{KeyRange, Tree, Trees, Write};
//! use futures::TryStreamExt;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let trees = Trees::new("east");
//! let storage = std::sync::Arc::new(Memory::default());
//! let silo = Silo::builder().storage(storage).with(|silo| trees.install(silo)).start().await?;
//!
//! let cities = Tree::open(&silo, "cities")?;
//! cities.put("Japan/Edo", "1,000,000").await?;
//! cities.atomic([Write::delete("Japan/Edo"), Write::put("Japan/Tokyo", "14,000,000")]).await?;
//!
//! let japan: Vec<_> = cities.scan(KeyRange::prefix("Japan/")).try_collect().await?;
//! assert_eq!(japan.len(), 1);
//! assert_eq!(japan[0].key, "Japan/Tokyo");
//! # Ok(())
//! # }
//! ```
//!
//! A tree knows nothing of other sites. [`Replica`] offers the local steps that replication is
//! built from.

extern crate grainery_runtime as grainery;

mod backup;
mod change;
mod error;
mod leaf;
pub mod limits;
mod link;
mod options;
mod pages;
mod registry;
mod replica;
mod router;
mod scan;
mod setup;
mod shelf;
mod snapshot;
mod staging;
mod transaction;
mod tree;
mod typed;
mod wal;
mod write;

pub use backup::estimate_backup_size;
pub use change::{Change, ChangeKind, TreeObserver};
pub use error::{Result, TreeError};
pub use grainery_model as model;
pub use grainery_model::{Export, ExportId, KeyRange, Mode, Stop, TxId};
pub use options::{GateOptions, TreeOptions};
pub use registry::TxStatus;
pub use replica::{Digests, RangeDigest, Replica};
pub use scan::{Entry, Scan, Value};
pub use setup::{ModeResolver, Trees};
pub use staging::Staged;
pub use transaction::Transaction;
pub use tree::{Tree, Versioned};
pub use typed::Typed;
pub use wal::{Applied, ExportRequest, LogBatch, LogQuery, Stats, WalState};
pub use write::Write;
