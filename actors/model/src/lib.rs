//! The data and the rules of Grainery's trees, with no clock, task or I/O.
//!
//! A write is a [`Record`]. A [`Ledger`] admits records in causal order and turns them into
//! [`Patch`]es, which change [`Row`]s. Rows are packed into [`Page`]s, and an export carries pages
//! and records in [`Chunk`]s.

mod clock;
mod codec;
mod export;
mod frame;
mod index;
mod ledger;
mod mode;
mod page;
mod range;
mod record;
mod row;
mod tally;
mod vector;

pub use clock::{Hlc, Millis};
pub use codec::{Format, FormatError};
pub use export::{Chunk, Export, ExportId, Trailer};
pub use frame::{Frame, Records};
pub use index::IndexedPage;
pub use ledger::{Admission, Ledger, Prepared, Stamp, Stop};
pub use mode::{Mode, UnknownMode, member_key, split_member_key};
pub use page::{Packer, Page, Rows};
pub use range::KeyRange;
pub use record::{Action, Op, Ops, Record, TxId};
pub use row::{Patch, Row, Version};
pub use tally::Tally;
pub use vector::{Base, Difference, Origin, SiteId, Vector};
