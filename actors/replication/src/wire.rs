//! The messages between sites, and an encoding for transports that have none of their own.

use bytes::Bytes;
use grainery_tree::{
    Export, ExportId, KeyRange, Mode,
    model::{Hlc, Vector},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{DeadLetter, Hints, ReplicationError, Result};

/// Which tree a call is about, and between which sites.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    /// The tree's logical name.
    pub tree: String,
    /// The calling site. A transport that authenticates its callers must check this against them.
    pub from: String,
    /// The site that is called: a push's receiver, or a snapshot's source.
    pub to: String,
}

impl Route {
    /// A call from one site to another.
    pub fn new(tree: &str, from: &str, to: &str) -> Self {
        Self { tree: tree.into(), from: from.into(), to: to.into() }
    }

    /// Refuses a blank name.
    pub fn validate(&self) -> Result<()> {
        named("tree name", &self.tree)?;
        named("site id", &self.from)?;
        named("site id", &self.to)
    }
}

pub(crate) fn named(what: &str, name: &str) -> Result<()> {
    match name.trim().is_empty() {
        true => Err(ReplicationError::Invalid(format!("a {what} must not be blank"))),
        false => Ok(()),
    }
}

/// A batch of log records, or a heartbeat if it has none.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Push {
    /// The tree, the sender and the receiver.
    pub route: Route,
    /// Drawn at random and kept on the sender's disk. It tells two sites with one id apart.
    pub identity: u64,
    /// The tree's merge mode at the sender.
    pub mode: Mode,
    /// The records, as the sender's log encodes them.
    pub records: Bytes,
    /// How many records there are.
    pub count: u64,
    /// All that the sender has applied.
    pub vector: Vector,
    /// What the sender's log can no longer supply.
    pub floor: Vector,
    /// Whether the sender is offering other sites' records as well as its own.
    pub relaying: bool,
    /// The sender has just started, reconnected or been re-seeded, so pushes to it need not wait.
    pub greeting: bool,
}

impl Push {
    /// Whether it carries no records.
    pub fn is_heartbeat(&self) -> bool {
        self.records.is_empty()
    }
}

/// The answer to a [`Push`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ack {
    /// All that the receiver holds durably.
    pub vector: Vector,
    /// The receiver's peers.
    pub peers: Vec<String>,
    /// Why some or all of the push was not taken.
    pub refusal: Option<Refusal>,
    /// The pace that the receiver asks for.
    #[serde(default)]
    pub hints: Hints,
}

/// Why a receiver did not take a push.
#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
pub enum Refusal {
    /// A record is not the next of its origin, or depends on one that the receiver lacks.
    #[error("the receiver lacks earlier records")]
    Gap,
    /// The sender's log cannot catch the receiver up, and no bootstrap is running there.
    #[error("the receiver has fallen off the log and must be re-seeded; see its status")]
    FellOff,
    /// The receiver takes no pushes until its bootstrap ends.
    #[error("the receiver is bootstrapping")]
    Bootstrapping,
    /// The receiver cannot apply a record, nor any after it.
    #[error("{0}")]
    DeadLetter(Box<DeadLetter>),
}

/// Asks for an export to be opened.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SnapshotRequest {
    /// The tree, the site that wants it and the source.
    pub route: Route,
    /// Leaves out rows stamped later, unless it is zero. A bootstrap always gives zero.
    pub as_of: Hlc,
    /// The keys wanted. With no ranges, all are.
    pub ranges: Vec<KeyRange>,
}

impl SnapshotRequest {
    /// Asks for everything.
    pub fn whole(route: Route) -> Self {
        Self { route, as_of: Hlc::ZERO, ranges: Vec::new() }
    }
}

/// Describes an export that has been opened.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SnapshotMetadata {
    /// The tree's logical name.
    pub tree: String,
    /// The site that holds the export.
    pub source: String,
    /// Its id, its start cut and its size.
    pub export: Export,
}

/// Asks for an open export's chunks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StreamRequest {
    /// The request that opened the export.
    pub snapshot: SnapshotRequest,
    /// The id from its metadata.
    pub export: ExportId,
    /// Where to resume. It is empty at the start.
    pub cursor: Bytes,
    /// About how large the chunks should be.
    pub chunk_bytes: usize,
}

const VERSION: u8 = 1;

/// A version byte, then MessagePack with named fields, so that either side can add optional ones.
///
/// # Panics
/// If serde cannot represent the value. Every message of this crate can be.
pub fn encode<T: Serialize>(message: &T) -> Bytes {
    let mut bytes = vec![VERSION];
    rmp_serde::encode::write_named(&mut bytes, message).expect("a message is serializable");
    bytes.into()
}

/// The inverse of [`encode`]. It ignores fields that it does not know.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let why = match bytes.split_first() {
        Some((&VERSION, body)) => {
            let mut decoder = rmp_serde::Deserializer::from_read_ref(body);
            decoder.set_max_depth(32);
            match T::deserialize(&mut decoder) {
                Ok(message) => return Ok(message),
                Err(error) => format!("a message cannot be decoded: {error}"),
            }
        }
        Some((version, _)) => {
            format!("a message has format version {version}, but this build reads {VERSION}")
        }
        None => "a message is empty".into(),
    };
    Err(ReplicationError::Malformed(why))
}
