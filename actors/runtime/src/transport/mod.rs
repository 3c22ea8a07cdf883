//! How frames travel between the nodes of one cluster.
//!
//! A transport moves opaque frames. It may lose, repeat or reorder them: the runtime matches
//! replies, discards repeats and restores order.

mod in_process;

use std::{fmt, io, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use self::in_process::InProcess;

/// The largest frame that the runtime sends, and that a transport must carry.
pub const MAX_FRAME_BYTES: usize = 64 << 20;

/// One run of a silo or client. A restart at the same address is a different node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId {
    /// Where the transport reaches it.
    pub address: Arc<str>,
    /// Drawn at random on each start.
    pub generation: u64,
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.address)
    }
}

/// Connects one node to the others.
#[async_trait]
pub trait Transport: Send + Sync + 'static {
    /// Starts passing the frames sent to this node to `inbox`.
    async fn bind(&self, generation: u64, inbox: Arc<dyn Inbox>) -> io::Result<Arc<dyn Endpoint>>;
}

/// A bound node's sending side. No method calls an [`Inbox`] before it returns, so the runtime may
/// hold locks while it sends.
#[async_trait]
pub trait Endpoint: Send + Sync + 'static {
    /// This node: its address, with the generation given to [`Transport::bind`].
    fn id(&self) -> NodeId;

    /// Queues a frame without waiting. A frame that is known never to have arrived comes back
    /// through [`Inbox::undelivered`], or is refused here if the queue for `to` is full.
    fn send(&self, to: &NodeId, frame: Bytes) -> Result<(), Congested>;

    /// Waits until the queued frames have been handed on. The runtime bounds the wait.
    async fn flush(&self);

    /// Drops every connection and queued frame at once, and frees the address and the inbox.
    fn close(&self);
}

/// The queue to a node is full, and the frame was not sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the queue to that node is full")]
pub struct Congested;

/// The runtime's receiving side. Its methods never wait, but may run grain code.
pub trait Inbox: Send + Sync + 'static {
    /// A frame has arrived.
    fn deliver(&self, from: &NodeId, frame: Bytes);

    /// No copy of a frame that this node sent has arrived, and none will.
    fn undelivered(&self, to: &NodeId, frame: Bytes, refusal: Refusal);

    /// An established connection has broken. Frames on it may or may not have arrived.
    fn broken(&self, peer: &NodeId);
}

/// Why a node could not be reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The connection was refused or could not be made. The node might still be running.
    Refused,
    /// The node has certainly ended, for instance because a later generation has its address.
    Gone,
}
